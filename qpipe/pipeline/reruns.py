"""Decides which jobs run once in every command.

The user's code does, since nothing can tell what it reads, unless `model.hermetic` is set. So does a job that fails,
since the cause may pass.
"""

import copy
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from qpipe.cache import keys, store
from qpipe.errors import Interruption, QpipeError
from qpipe.jobs import Artifact, Job
from qpipe.spec.sections import Spec

Declared = Mapping[str, Path] | None
"""Maps keys of the spec to all the files that the user's code reads. It is None if the user has not declared them."""
Watch = Callable[[float], None]
"""A watch is told how long a job has been running, and stops the job by raising."""


class TimeLimit(Interruption):
    """A sweep's trial took too long."""


def declared(spec: Spec) -> Declared:
    return keys.named_files(spec) if spec.model.hermetic else None


@dataclass(frozen=True)
class Keyed:
    """Describes a job as the cache sees it."""

    key: str
    inputs: dict[str, str]
    further: dict[str, Path]
    """These inputs are not fields of the job."""
    folders: list[Path]
    """The job's code is in these folders."""
    has_user_code: bool
    always_runs: bool
    """The entries of such a job serve no later command, except `qpipe plan`."""

    @property
    def job_digest(self) -> str:
        """Digests only the job's own fields, which trials that differ elsewhere have in common."""
        return keys.digest({name: text for name, text in self.inputs.items() if name not in self.further})


def keyed(job: Job, files: Declared = None) -> Keyed:
    has_user_code, further = bool(keys.user_code(job)), {}
    if has_user_code and files:
        own = keys.named_files(job)
        further = {name: path for name, path in files.items() if name not in own}
    inputs, always_runs = keys.describe(job, further), has_user_code and files is None
    key = (store.UNSHARED if always_runs else "") + keys.digest([job.kind(), inputs])
    return Keyed(key, inputs, further, keys.code_folders(job), has_user_code, always_runs)


@dataclass
class History:
    """Remembers what the user's code gave and which jobs failed, so that all builds of a command get the same."""

    home: Path = Path("/")
    """Paths of the user's code are relative to this, so that the history can outlive one copy of the project."""
    artifacts: dict[tuple[str, ...], Artifact] = field(default_factory=dict)
    turns: dict[tuple[str, ...], threading.Lock] = field(default_factory=lambda: defaultdict(threading.Lock))
    failures: dict[tuple[str, ...], tuple[QpipeError, float]] = field(default_factory=dict)

    def run_once(self, kind: str, job: Keyed, get: Callable[[], tuple[Artifact, bool]]) -> tuple[Artifact, bool]:
        """Returns an artifact, and whether it was there already."""
        # What one spec may take from the cache, another that is not hermetic may not.
        name = (kind, job.job_digest, str(job.always_runs), *self._folders(job))
        with self.turns[name]:
            if name in self.artifacts and self.artifacts[name].folder.exists():
                return self.artifacts[name], True
            self.artifacts[name], cached = get()
            return self.artifacts[name], cached

    @contextmanager
    def fail_once(self, job: Keyed, watch: Watch | None) -> Iterator[Watch]:
        """Fails as the job did before, or else runs the block, which has to use the watch that it is given."""
        name, elapsed = (job.key, *self._folders(job)), 0.0

        def timing(seconds: float) -> None:
            nonlocal elapsed
            elapsed = seconds
            if watch:
                watch(seconds)

        if name in self.failures and _would_fail_again(*self.failures[name], timing):
            raise copy.copy(self.failures[name][0])  # each build points the error at its own spec
        try:
            yield timing
        except QpipeError as error:
            self.failures[name] = copy.copy(error), elapsed
            raise

    def _folders(self, job: Keyed) -> list[str]:
        """A key does not cover what the code imports, so the same file in another folder is another job."""
        return [os.path.relpath(folder, self.home) for folder in job.folders]


def _would_fail_again(error: QpipeError, seconds: float, watch: Watch) -> bool:
    """A job that was stopped runs again only for a trial that has more time left."""
    if not isinstance(error, TimeLimit):
        return True
    try:
        watch(seconds)
    except TimeLimit:
        return True
    return False
