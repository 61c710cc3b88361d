"""The former names of `local` and `usercode.running`, until their last callers have moved."""

from types import SimpleNamespace

from qpipe.worker.process.local import is_local, shown
from qpipe.worker.process.usercode import running

__all__ = ["TRACER", "is_local", "shown"]

TRACER = SimpleNamespace(watching=running, folders=[], _is_hooked=False)
