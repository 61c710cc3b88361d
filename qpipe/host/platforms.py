"""Refuses platforms that qpipe does not run on. This is imported first, so it has to load anywhere."""

import sys

from qpipe.errors import ToolError

PYTHONS = (3, 11), (3, 12), (3, 13)


def require_supported() -> None:
    if sys.platform in ("win32", "cygwin"):
        raise ToolError("qpipe does not run on Windows", hint="use WSL 2, or a Linux container")
    if sys.version_info[:2] not in PYTHONS:
        first, last, this = ("{}.{}".format(*version) for version in (PYTHONS[0], PYTHONS[-1], sys.version_info))
        raise ToolError(
            f"qpipe does not run on Python {this}, for which its toolchain cannot be installed",
            hint=f"use Python {first} to {last}",
        )
