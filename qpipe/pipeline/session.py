"""Runs jobs through the cache."""

import os
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import TypeAdapter, ValidationError

from qpipe.cache import code, keys, remote, store
from qpipe.cache.store import Store
from qpipe.errors import QpipeError, StageError, UsageError
from qpipe.host import shim
from qpipe.host.client import SERVER
from qpipe.host.cores import Cores
from qpipe.jobs import LOG, Artifact, Job
from qpipe.pipeline import reruns
from qpipe.pipeline.reruns import Watch
from qpipe.spec.fields import Size


class Cancelled(Exception):
    """Nobody wants the job's result any more."""


class Progress:
    """A front end is told of a build through these methods, from any thread."""

    def step(self, name: str, stage: str) -> None:
        """A step missed the cache and has started."""

    def say(self, text: str) -> None:
        """A sweep has news, or there is a warning."""

    def log(self, text: str) -> None:
        """The toolchain printed something, or a pass declined a node."""


@dataclass(frozen=True)
class Result:
    artifact: Artifact
    inputs: dict[str, str]
    cached: bool
    seconds: float


def parse_size(text: str, what: str) -> int:
    try:
        return TypeAdapter[int](Size).validate_python(text)
    except ValidationError:
        raise UsageError(f'{what} is "{text}", which is not a size', hint="write it like 500MiB or 2GiB") from None


def cache_limit() -> int:
    chosen = os.environ.get("QPIPE_CACHE_SIZE")
    return parse_size(chosen, "QPIPE_CACHE_SIZE") if chosen else store.DEFAULT_LIMIT


class Session:
    """A session has one command's cache, scratch space and share of the cores. Threads may share it."""

    def __init__(self, *, cache: bool = True, jobs: int | None = None, progress: Progress | None = None) -> None:
        look_again()
        self.limit = cache_limit()
        self.progress = progress or Progress()
        self.cancelled = threading.Event()
        self._scratch = tempfile.TemporaryDirectory(prefix="qpipe-", ignore_cleanup_errors=True)
        self.store = Store(store.default_folder() if cache else Path(self._scratch.name))
        shared = remote.Remote.configured() if cache else None
        self.remote = shared and remote.Reader(shared, self.store, self.progress.say)
        self._cores = Cores(jobs)
        self.history = reruns.History()
        self.may_be_idle: bool | None = None
        """This says whether the user's code may be all that has to run. The first build to run any finds out."""
        self._turns = defaultdict[str, threading.Lock](threading.Lock)  # a read-only cache has no locks
        self.entries: set[Path] = set()
        """These are the folders of the jobs that it has run or found."""
        self._grew = False
        self._shim: Artifact | None = None
        self.promised_shim = Artifact(Path(self._scratch.name, "shim"), shim_key())
        """This stands for the shim, which is compiled only once a job that has it misses the cache."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancelled.set()
        if self._grew:
            self.store.prune_if_due(self.limit)
        self._scratch.cleanup()

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch.name))

    def run(
        self,
        job: Job,
        stage: str,
        *,
        name: str = "",
        keep: bool = True,
        watch: Watch | None = None,
        before: Callable[[reruns.Keyed], object] | None = None,
        declared: reruns.Declared = None,
    ) -> Result:
        """Runs a job unless the cache has its result. Without `keep`, it runs whatever happened before.

        `name` is shown as progress. `before` is called only if the job has to run.
        """
        started = time.perf_counter()
        keyed = reruns.keyed(job, declared)
        key, inputs = keyed.key, keyed.inputs

        def produce(folder: Path) -> None:
            if before:
                before(keyed)
            if any(value == self.promised_shim for _, value in keys.leaves(job)):
                with suppress(FileExistsError):
                    self.promised_shim.folder.symlink_to(self.shim().folder)
            with self.history.fail_once(keyed, watch) if keep else nullcontext(watch) as watching:
                self._work(job, name or job.kind(), stage, folder, watching)
            if changed := [field for field, text in keys.describe(job, keyed.further).items() if text != inputs[field]]:
                raise UsageError(f"{changed[0]} changed while it was being read", hint="run the command again")

        def obtain() -> tuple[Artifact, bool]:
            if keyed.always_runs:
                return self._made(key, produce), False
            return self._through_cache(key, keyed.folders, produce)

        if not keep:
            produce(folder := self.new_folder())
            artifact, cached = Artifact(folder, store.identity(folder)), False
        else:
            artifact, cached = self.history.run_once(job.kind(), keyed, obtain) if keyed.has_user_code else obtain()
        self.entries.add(artifact.folder)
        return Result(artifact, inputs, cached, time.perf_counter() - started)

    def shim(self) -> Artifact:
        def produce(folder: Path) -> None:
            with self._cores.up_to(2) as cores:
                if cores > 1 and shim.compiler():
                    SERVER.start()  # its import and the compiler each take a core
                shim.compile_into(folder)

        if not self._shim:
            self._shim = Artifact(self.made_here(shim_key(), produce).folder, shim_key())
        return self._shim

    def made_here(self, key: str, produce: Callable[[Path], None]) -> Artifact:
        """Caches what the driver makes itself. That is code, so it never goes to another machine."""
        return self._through_cache(f"{store.UNSHARED}{key}", [], produce)[0]

    def _through_cache(self, key: str, folders: list[Path], produce: Callable[[Path], None]) -> tuple[Artifact, bool]:
        if found := self.store.find(key, folders):
            return found, True
        with self._turns[key], self.store.lock(key):
            if found := self.store.find(key, folders):
                return found, True
            if self.remote and (fetched := self.remote.fetch(key, folders, self.new_folder())):
                self._grew = True
                return self.store.add(key, fetched), True
            return self._made(key, produce), False

    def _made(self, key: str, produce: Callable[[Path], None]) -> Artifact:
        produce(folder := self.new_folder())
        self._grew = True
        return self.store.add(key, folder)

    def _work(self, job: Job, name: str, stage: str, folder: Path, watch: Watch | None) -> None:
        shown, started = 0, time.monotonic()

        def forward_log() -> None:
            nonlocal shown
            with suppress(FileNotFoundError), (folder / LOG).open("rb") as log:
                log.seek(shown)
                if text := log.read():
                    shown += len(text)
                    self.progress.log(text.decode(errors="replace"))

        def waiting() -> None:
            nonlocal started
            forward_log()
            if self.cancelled.is_set():
                raise Cancelled
            if not (folder / LOG).exists():  # the toolchain is still being imported
                started = time.monotonic()
            if watch:
                watch(time.monotonic() - started)

        with self._cores.up_to(job.processes) as cores:
            waiting()
            self.progress.step(name, stage)
            try:
                SERVER.run(job, folder, cores, waiting)
            except QpipeError as error:
                error.folder = folder
                error.log = (folder / LOG).read_text(errors="replace") if (folder / LOG).exists() else ""
                if isinstance(error, StageError):
                    error.stage, error.message = stage, f"the {stage} stage failed: {error.message}"
                raise
            finally:
                forward_log()


def look_again() -> None:
    """Reads the code anew, since a process may outlive an installation or an edit of qpipe."""
    keys.surroundings.cache_clear()
    code.look_again()


def shim_key() -> str:
    """Returns the shim's key and identity. What it does depends on its source alone, whichever compiler built it."""
    sources = [code.source_of(file) for file in (shim.SOURCE, shim.__file__)]
    return keys.digest(["shim", keys.surroundings(), sources, code.package_digest("executorch")])
