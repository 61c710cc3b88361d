"""Finds WAV files that were cut short, which libsndfile reads without an error.

Its log does mention them, but is too small to be relied on: a long comment in the file fills it first.
"""

import os
from typing import IO, Literal

_LEFT_OPEN = 0x7FFF_0000
"""Programs that write to a pipe cannot know the length, and give one from here up."""


def missing_bytes(stream: IO[bytes]) -> int:
    """Counts the bytes of sound that the header promises and the file lacks. A file of another format lacks none."""
    end = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    if (magic := stream.read(12)[:4]) not in (b"RIFF", b"RIFX", b"RF64"):
        return 0
    order: Literal["big", "little"] = "big" if magic == b"RIFX" else "little"
    long_size = 0
    while len(header := stream.read(8)) == 8:
        name, size, start = header[:4], int.from_bytes(header[4:], order), stream.tell()
        if name == b"ds64":
            long_size = int.from_bytes(stream.read(16)[8:], order)
        if name == b"data":
            return max(0, start + (size if size < _LEFT_OPEN else long_size) - end)
        stream.seek(start + size + size % 2)
    return 0
