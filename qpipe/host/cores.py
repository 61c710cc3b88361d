"""Share out the cores among jobs, and among the processes that they start."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Cores:
    def __init__(self, count: int | None = None) -> None:
        self._free = threading.Semaphore(count or max(2, os.cpu_count() or 1))

    @contextmanager
    def up_to(self, wanted: int) -> Iterator[int]:
        """Wait for one, and take as many more as are free now."""
        self._free.acquire()
        taken = 1
        try:
            while taken < wanted and self._free.acquire(blocking=False):
                taken += 1
            yield taken
        finally:
            self._free.release(taken)
