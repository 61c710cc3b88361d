"""Finds QEMU, which runs code for the cores with MVE."""

import shutil
import subprocess
from contextlib import suppress

PROGRAM = "qemu-system-arm"
HOW_TO_GET = "install QEMU 6.2 or later (Debian: apt install qemu-system-arm; macOS: brew install qemu)"


def version() -> str | None:
    """Gives None unless there is a QEMU that has MVE."""
    with suppress(OSError, IndexError, ValueError, subprocess.SubprocessError):
        if shutil.which(PROGRAM):
            number = subprocess.run([PROGRAM, "--version"], capture_output=True, text=True, timeout=60).stdout.split()[
                3
            ]
            return number if tuple(map(int, number.split(".")[:2])) >= (6, 2) else None
    return None
