"""Runs the user's code once in every command, since nothing can tell what it reads, unless `model.hermetic` is set."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from qpipe.cache import keys, store
from qpipe.jobs import Artifact, Job
from qpipe.spec.sections import Spec

Declared = Mapping[str, Path] | None
"""Maps keys of the spec to all the files that the user's code reads. It is None if the user has not declared them."""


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
class Given:
    """Remembers what the user's code gave during one command, so that all builds and trials get the same."""

    artifacts: dict[tuple[str, ...], Artifact] = field(default_factory=dict)
    turns: dict[tuple[str, ...], threading.Lock] = field(default_factory=lambda: defaultdict(threading.Lock))
    home: Path = Path("/")
    """Paths of the user's code are relative to this, so that the record can outlive one copy of the project."""

    def once(self, kind: str, job: Keyed, get: Callable[[], tuple[Artifact, bool]]) -> tuple[Artifact, bool]:
        """Returns an artifact, and whether it was there already."""
        # What one spec may take from the cache, another that is not hermetic may not.
        folders = (os.path.relpath(folder, self.home) for folder in job.folders)
        name = (kind, job.job_digest, str(job.always_runs), *folders)
        with self.turns[name]:
            if name in self.artifacts and self.artifacts[name].folder.exists():
                return self.artifacts[name], True
            self.artifacts[name], cached = get()
            return self.artifacts[name], cached
