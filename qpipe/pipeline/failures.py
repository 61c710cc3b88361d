"""Remembers the jobs that failed during one command. The cache never holds a failure, since its cause may pass."""

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from qpipe.errors import Interruption, QpipeError

Watch = Callable[[float], None]
"""A watch is told how long a job has been running, and stops the job by raising."""


class TimeLimit(Interruption):
    """A sweep's trial took too long."""


@dataclass
class Failures:
    home: Path = Path("/")
    """Paths of the user's code are relative to this, so that the record can outlive one copy of the project."""
    known: dict[tuple[str, ...], tuple[QpipeError, float]] = field(default_factory=dict)

    @contextmanager
    def once(self, key: str, code_folders: list[Path], watch: Watch | None) -> Iterator[Watch]:
        """Fails as the job did before, or else runs the block, which has to use the watch that it is given."""
        # A key does not cover what the code imports, so the same file in another folder is another job.
        job, elapsed = (key, *(os.path.relpath(folder, self.home) for folder in code_folders)), 0.0

        def timing(seconds: float) -> None:
            nonlocal elapsed
            elapsed = seconds
            if watch:
                watch(seconds)

        if job in self.known and _would_fail_again(*self.known[job], timing):
            raise copy.copy(self.known[job][0])  # each build points the error at its own spec
        try:
            yield timing
        except QpipeError as error:
            self.known[job] = copy.copy(error), elapsed
            raise


def _would_fail_again(error: QpipeError, seconds: float, watch: Watch) -> bool:
    """A job that was stopped runs again only for a trial that has more time left."""
    if not isinstance(error, TimeLimit):
        return True
    try:
        watch(seconds)
    except TimeLimit:
        return True
    return False
