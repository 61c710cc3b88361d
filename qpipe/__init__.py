"""Build a PyTorch model into a verified, quantized ExecuTorch program."""

import importlib
from typing import TYPE_CHECKING, Any

from qpipe.errors import QpipeError, StageError, ToolError, UsageError

if TYPE_CHECKING:
    from qpipe.api import Audit, Report, SweepResult, build, check, sweep

__all__ = [
    "Audit",
    "QpipeError",
    "Report",
    "StageError",
    "SweepResult",
    "ToolError",
    "UsageError",
    "build",
    "check",
    "sweep",
]

# Python binds a subpackage's name here when it first loads it. Getting that over with leaves `sweep` to the function.
importlib.import_module("qpipe.sweep")
del globals()["sweep"]


def __getattr__(name: str) -> Any:
    """Loads the API on first use, so that `qpipe --help` and the worker do not pay for it."""
    if name not in __all__:
        raise AttributeError(f"module 'qpipe' has no attribute {name!r}")
    from qpipe.host import platforms

    platforms.require_supported()
    return getattr(importlib.import_module("qpipe.api"), name)
