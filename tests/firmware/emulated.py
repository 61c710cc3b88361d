"""`python -m tests.firmware.emulated PTE LIBRARY` calls the library's main, with what the wheel lacks registered."""

import ctypes
import sys
from pathlib import Path

from qpipe.pipeline.session import Session
from qpipe.worker.runtime.program import Program

pte, library = map(Path, sys.argv[1:])
with Session() as session:
    program = Program(pte, pte.with_name("delegates"), session.shim(), on_vulkan=False)
program.load()
sys.exit(ctypes.CDLL(str(library.absolute())).main())
