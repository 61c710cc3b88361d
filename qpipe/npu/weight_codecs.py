"""The two compressions of weights. Both give a flat sequence, in the order in which the NPU uses them."""

import ctypes
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Self

import numpy as np
from ethosu import mlw_codec

from qpipe.npu.errors import StreamError
from qpipe.npu.memory import Array

_HEADER_BYTES = 32


class StandardDecoder:
    """Vela's own decoder, in a child process, since it calls exit() on a damaged stream."""

    def __enter__(self) -> Self:
        self._child = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        return self

    def __exit__(self, *_: object) -> None:
        self._child.shutdown()

    def __call__(self, encoded: bytes) -> Array:
        try:
            return self._child.submit(_decode_standard, encoded).result()
        except BrokenProcessPool:
            raise StreamError("has weights that do not decode") from None


def _decode_standard(encoded: bytes) -> Array:
    """Through the C function of mlw_decode.h. Python's would make an object of each weight, in four times as long."""
    codec, weights = ctypes.CDLL(mlw_codec.__file__), ctypes.c_void_p()
    count = codec.mlw_decode(encoded, len(encoded), ctypes.byref(weights), False)
    decoded = np.frombuffer(ctypes.string_at(weights, 2 * count), np.int16)
    codec.mlw_free_outbuf(weights)
    return decoded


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
