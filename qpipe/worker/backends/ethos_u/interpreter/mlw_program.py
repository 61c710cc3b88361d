"""Vela's decoder of weights, as a program that starts in less time than a fork of the toolchain takes.

It calls the C function of mlw_decode.h. Python's would make an object of each weight, in four times as long.
"""

import ctypes
import io
import os
import sys

_LENGTH_BYTES = 8


def send(stream: io.BufferedIOBase, data: bytes) -> None:
    stream.write(len(data).to_bytes(_LENGTH_BYTES) + data)
    stream.flush()


def receive(stream: io.BufferedIOBase) -> bytes | None:
    """None once the other side has gone."""
    head = stream.read(_LENGTH_BYTES)
    data = stream.read(length := int.from_bytes(head))
    return data if head and len(data) == length else None


def _serve(library: str) -> None:
    codec, weights = ctypes.CDLL(library), ctypes.c_void_p()
    with os.fdopen(0, "rb") as requests, os.fdopen(os.dup(1), "wb") as answers:
        os.dup2(2, 1)  # the decoder prints its complaints
        while (encoded := receive(requests)) is not None:
            count = codec.mlw_decode(encoded, len(encoded), ctypes.byref(weights), False)
            send(answers, ctypes.string_at(weights, 2 * count))
            codec.mlw_free_outbuf(weights)


if __name__ == "__main__":
    _serve(sys.argv[1])
