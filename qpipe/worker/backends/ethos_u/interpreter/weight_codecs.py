"""The two compressions of weights. Both give a flat sequence, in the order in which the NPU uses them."""

import subprocess
import sys
from contextlib import suppress
from typing import Any, Self

import numpy as np
from ethosu import mlw_codec

from qpipe.worker.backends.ethos_u.interpreter import mlw_program
from qpipe.worker.backends.ethos_u.interpreter.errors import StreamError
from qpipe.worker.backends.ethos_u.interpreter.memory import Array

_HEADER_BYTES = 32


class StandardDecoder:
    """Vela's own decoder, in a child process, since it calls exit() on a damaged stream."""

    def __enter__(self) -> Self:
        self._child: Any = None
        return self

    def __exit__(self, *_: object) -> None:
        if self._child:
            self._child.kill()
            self._child.communicate()

    def __call__(self, encoded: bytes) -> Array:
        if not self._child:
            command = [sys.executable, "-P", "-S", mlw_program.__file__, mlw_codec.__file__]
            self._child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        with suppress(BrokenPipeError):  # and then no answer comes
            mlw_program.send(self._child.stdin, encoded)
        if (decoded := mlw_program.receive(self._child.stdout)) is None:
            raise StreamError("has weights that do not decode")
        return np.frombuffer(decoded, np.int16)


def decode_fast(encoded: bytes) -> Array:
    """The U85's FWD: a header, and then whole bytes, or 2-bit or 4-bit indices into the header's palette."""
    header = int.from_bytes(encoded[:_HEADER_BYTES], "little")
    body = np.frombuffer(encoded[_HEADER_BYTES:], np.uint8)
    is_raw, has_small_palette = header & 1, header & 2
    if is_raw:
        adjustment = np.uint8(header >> 104 & 0xFF).view(np.int8)
        return body.view(np.int8).astype(np.int16) - adjustment
    entries = np.array([header >> 112 + 9 * index & 0x1FF for index in range(16)], np.int16)
    palette = np.where(entries & 1, -(entries >> 1), entries >> 1)
    bits = 2 if has_small_palette else 4
    indices = body[:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    weights: Array = palette[indices.ravel()]
    return weights
