"""Catches what native code prints."""

import ctypes
import io
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

_LIBC = ctypes.CDLL(None)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    _LIBC.fflush(None)


@contextmanager
def captured() -> Iterator[io.StringIO]:
    """Collects all that is written to descriptors 1 and 2. The text is there once the block has ended."""
    text, saved = io.StringIO(), {stream: os.dup(stream) for stream in (1, 2)}
    with tempfile.TemporaryFile() as file:
        _flush()
        for stream in saved:
            os.dup2(file.fileno(), stream)
        try:
            yield text
        finally:
            _flush()
            for stream, original in saved.items():
                os.dup2(original, stream)
                os.close(original)
            file.seek(0)
            text.write(file.read().decode(errors="replace"))
