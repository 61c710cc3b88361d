"""`python -m tests.firmware.planted PTE LIBRARY` runs a self-test once for each kernel or delegate that it calls, with
one code of that call's result a step off. It prints each call's name and the status, after those of a healthy run."""

import ctypes
import os
import sys
from pathlib import Path

import torch

from qpipe.pipeline.session import Session
from qpipe.worker.runtime.program import Program


def main(pte, library):
    with Session() as session:
        program = Program(pte, pte.with_name("delegates"), session.shim(), native=False)
    calls, wrong = [], None

    def faulty(name, handler):
        def call(blob, values):
            handler(blob, values)
            if values[-1].dtype == torch.int8:
                values[-1].view(-1)[-1] ^= len(calls) == wrong
                calls.append(name)

        return call

    program.load({name: faulty(name, handler) for name, handler in program.handlers().items()})
    firmware = ctypes.CDLL(str(library.absolute()))
    print("healthy", firmware.model_init() or firmware.model_self_test())
    for wrong, name in enumerate(calls.copy()):  # noqa: B007 (the handlers read it)
        calls.clear()
        print(name, firmware.model_self_test(), flush=True)


main(*map(Path, sys.argv[1:]))
os._exit(0)
