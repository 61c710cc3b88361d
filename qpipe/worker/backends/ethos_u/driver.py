"""Puts the interpreter behind the functions of Arm's driver, and holds a caller to that driver's rules."""

import functools
import struct
from pathlib import Path

import numpy as np

from qpipe.worker.backends.ethos_u.interpreter import Interpreter, StreamError
from qpipe.worker.backends.ethos_u.interpreter.blob import Blob, BlobSlot, unwrap
from qpipe.worker.backends.ethos_u.interpreter.memory import SCRATCH
from qpipe.worker.pte.support import AddressSpace, Failed, StandInDriver

_REQUEST = struct.Struct("<8Q")
_ALIGNMENT = 16


class EthosUDriver(StandInDriver):
    engine = "qpipe's interpreter for the Ethos-U command streams"
    folder = Path(__file__).with_name("firmware") / "stand_in"

    def serve(self, memory: AddressSpace, request: int) -> None:
        log2_macs, start, size, *regions, fast_bytes = _REQUEST.unpack(memory.read(request, _REQUEST.size))
        constants, constant_bytes, scratch, scratch_bytes = regions
        if (payload := memory.read(start, size))[:4] != b"COP1" or size % 4:
            raise Failed("the driver gets something other than whole words of a command stream")
        try:
            configuration, stream = unwrap(payload)
            if any(address % _ALIGNMENT for address in (start + size - len(stream), constants, scratch)):
                raise Failed(f"the driver gets an address that is not a multiple of {_ALIGNMENT}")
            if configuration & 0xF != log2_macs:
                raise Failed("the command stream is for another NPU than the one that was reserved")
            interpreter = _interpreter(payload, memory.read(constants, constant_bytes), scratch_bytes, fast_bytes)
            (after,) = interpreter.run([np.frombuffer(memory.read(scratch, scratch_bytes), np.uint8)[None]])
        except StreamError as error:
            raise Failed(f"the NPU's command stream fails: {error}") from None
        memory.write(scratch, after.tobytes())


@functools.cache
def _interpreter(payload: bytes, constants: bytes, scratch_bytes: int, fast_bytes: int) -> Interpreter:
    """Its one input and its one output are the whole scratch, with whatever else that holds."""
    whole = [BlobSlot((scratch_bytes,), 1, 0, SCRATCH)]
    return Interpreter(Blob(payload, constants, scratch_bytes, whole, whole), fast_bytes)
