"""Shares out the cores among jobs, and among the processes that they start."""

import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def available(root: Path = Path("/")) -> int:
    """Counts the cores that this process may use: those that it may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *map(math.ceil, _quotas(root))])


def _quotas(root: Path) -> Iterator[float]:
    """Yields, in cores, the quotas of this process's control group and those above it, in both cgroup versions."""
    try:
        groups = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return
    for _, controllers, group in groups:
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount, files = ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]) if controllers else ("", ["cpu.max"])
        # A container may have its own group at the top of the mount, whatever its path on the host.
        for name in (own := Path(group.lstrip("/")), *own.parents):
            with suppress(OSError, ValueError):  # no such group, or "max"
                folder = root / "sys/fs/cgroup" / mount / name
                quota, period = map(int, " ".join((folder / file).read_text() for file in files).split())
                if quota > 0:
                    yield quota / period


class Cores:
    def __init__(self, count: int | None = None) -> None:
        self._free = threading.Semaphore(count or available())

    @contextmanager
    def up_to(self, wanted: int) -> Iterator[int]:
        """Waits for one core, and takes as many more as are free now."""
        self._free.acquire()
        taken = 1
        try:
            while taken < wanted and self._free.acquire(blocking=False):
                taken += 1
            yield taken
        finally:
            self._free.release(taken)
