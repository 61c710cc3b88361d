"""Decodes the two compressions of weights, each into a flat sequence in the order in which the NPU uses them."""

import functools
import os
import sys

import numpy as np
from ethosu import mlw_codec

from qpipe.host.children import Child, Died
from qpipe.worker.backends.ethos_u.interpreter import mlw_program
from qpipe.worker.backends.ethos_u.interpreter.errors import StreamError
from qpipe.worker.backends.ethos_u.interpreter.memory import Array

_HEADER_BYTES = 32


def decode_standard(encoded: bytes) -> Array:
    """Runs Vela's own decoder in a child process, since it calls exit() on a damaged stream."""
    decoder = _decoder(os.getpid())
    decoder.send(encoded)
    try:
        return np.frombuffer(decoder.receive(), np.int16)
    except Died as died:
        _decoder.cache_clear()
        died.raise_if_killed("the decoder of weights")
        raise StreamError("has weights that do not decode") from None


@functools.cache
def _decoder(parent: int) -> Child:
    """Starts one for each process, since a fork must not talk to its parent's."""
    return Child([sys.executable, "-P", "-S", mlw_program.__file__, mlw_codec.__file__])


def decode_fast(encoded: bytes) -> Array:
    """Decodes the U85's FWD: a header, and then whole bytes, or 2-bit or 4-bit indices into the header's palette."""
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
