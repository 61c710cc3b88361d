"""Tells when a failure comes from a full temporary folder. Most tools then report something else."""

import errno
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from qpipe.errors import Interruption, StageError

_NEARLY_FULL = 1 << 20


class Full(Interruption):
    """A full disk says nothing about the model or the file."""


def full(folder: str | Path) -> Full:
    return Full(f"the temporary folder {folder} is full", hint="free some space, or name another in TMPDIR")


def is_full(folder: str | Path) -> bool:
    with suppress(OSError):
        return shutil.disk_usage(folder).free < _NEARLY_FULL
    return False


def is_lack_of_space(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def explain(error: OSError) -> StageError | None:
    """Blames the temporary folder, since the driver reports a failure to write anywhere else where it happens."""
    return full(tempfile.gettempdir()) if is_lack_of_space(error) else None
