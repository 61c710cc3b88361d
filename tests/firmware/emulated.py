"""`python -m tests.firmware.emulated PTE LIBRARY` calls the library's main, with what the wheel lacks registered."""

import ctypes
import gc
import os
import sys
from pathlib import Path


def main(pte, library):
    from qpipe.pipeline.session import Session
    from qpipe.worker.runtime.program import Program

    with Session() as session:
        program = Program(pte, pte.with_name("delegates"), session.shim(), native=False)
    program.load()
    return ctypes.CDLL(str(library.absolute())).main()


# Collecting during torch's import, and shutting it down in order, each take longer than the program runs.
gc.disable()
status = main(*map(Path, sys.argv[1:]))
ctypes.CDLL(None).fflush(None)
os._exit(status)
