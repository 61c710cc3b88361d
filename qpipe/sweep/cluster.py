"""Runs trials on Dask workers that share no files with this machine or with each other."""

import dataclasses
import functools
import os
import pickle
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, cast

from qpipe.cache import code, keys
from qpipe.cache.files import visible_files, visible_folders
from qpipe.errors import StageError, ToolError, UsageError
from qpipe.facts import Facts
from qpipe.host.tools import versions
from qpipe.jobs import Artifact
from qpipe.pipeline import project, reruns, steps
from qpipe.pipeline.builder import Build
from qpipe.pipeline.graph import Step
from qpipe.pipeline.session import Cancelled, Result, Session
from qpipe.spec.fields import Reference
from qpipe.sweep.space import Point
from qpipe.sweep.trial import TrialOutcome, attempt, failure, runner_files, standalone_spec

_CONNECT_SECONDS = 15
_SPEC = ".qpipe-trial.yaml"
_GIVEN = ".qpipe-given"
_FIRST_STEPS = steps.export, steps.calibration, steps.evaluation


def toolchain(tools: tuple[str, ...]) -> dict[str, str]:
    return versions(tools) | {"qpipe's source": keys.digest(code.sources())[:12]}


def _require_toolchain(worker: str, theirs: object, ours: dict[str, str]) -> None:
    if not isinstance(theirs, dict):
        hint = "install it there, or stop that worker"
        raise ToolError(f"the Dask worker {worker} cannot run qpipe: {theirs}", hint=hint)
    if differing := [tool for tool in ours if theirs.get(tool) != ours[tool]]:
        listed = ", ".join(f"{tool} {theirs.get(tool, 'missing')} for {ours[tool]}" for tool in differing)
        message = f"the Dask worker {worker} has another toolchain, which would build other bytes: {listed}"
        raise ToolError(message, hint="install the same versions there, or stop that worker")


@contextmanager
def connect(address: str, session: Session, points: list[Point]) -> Iterator[Callable[[Build, Path], TrialOutcome]]:
    """Checks the workers' toolchains, and yields the function that runs a trial on one of them."""
    try:
        import distributed
    except ModuleNotFoundError:
        raise ToolError("--scheduler needs Dask", hint="install qpipe with its `dask` extra") from None
    tools = tuple(sorted({tool for x in points if x.project for tool in x.project.spec.target.family.tools}))
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        hint = "start one with `dask scheduler`"
        raise UsageError(f"cannot reach a Dask scheduler at {address}: {error}", hint=hint) from None
    with closing(client):
        workers = client.scheduler_info(n_workers=-1)["workers"]
        for worker, theirs in client.run(toolchain, tools, on_error="return").items():
            _require_toolchain(f"{workers.get(worker, {}).get('name', '')} ({worker})", theirs, toolchain(tools))
        if not workers:
            session.progress.say("the scheduler has no workers yet; start some with `dask worker`")
        yield _Cluster(client, tools).attempt


class _Cluster:
    def __init__(self, client: Any, tools: tuple[str, ...]) -> None:
        self._client, self._tools, self._sweep = client, tools, uuid.uuid4().hex
        self._files: dict[str, Any] = {}
        self._guard = threading.Lock()

    def attempt(self, build: Build, out: Path) -> TrialOutcome:
        from distributed import CancelledError, KilledWorker

        try:
            given = _run_sources(build)
        except (UsageError, StageError) as error:
            return failure(build, error)
        # A worker lays the files out as they are here, below a folder of its own.
        paths = _inputs(build)
        root = Path(os.path.commonpath([build.project.path.parent, *(path.parent for path in paths)]))
        sent = {path.relative_to(root): path for path in paths}
        for name, result in given.items():
            folder = result.artifact.folder
            sent |= {Path(_GIVEN, name, path.relative_to(folder)): path for path in _with_contents(folder)}
        files = {name: path for name, path in sent.items() if not path.is_dir()}
        future = self._client.submit(
            _attempt_on_worker,
            standalone_spec(build.project, root),
            [str(name) for name in sent if name not in files],
            [(str(name), file.stat().st_mode & 0o777) for name, file in files.items()],
            list(map(self._upload, files.values())),
            pickle.dumps(given),  # or Dask would look for tasks in it
            (self._sweep, str(out), build.strict, build.timeout, self._tools, toolchain(self._tools)),
            key=f"qpipe-trial-{out.name}-{uuid.uuid4().hex}",
        )
        while not build.session.cancelled.wait(0.05):
            if future.done():
                try:
                    return cast(TrialOutcome, future.result())
                except KilledWorker:
                    return TrialOutcome("crashed", "every Dask worker that took it died")
                except CancelledError:
                    hint = "run the sweep again"
                    raise StageError("the connection to the Dask scheduler was lost", hint=hint) from None
        future.cancel()
        raise Cancelled

    def _upload(self, file: Path) -> Any:
        """Sends a file once, as a task named by its digest. Unlike scattered data, that survives a worker's death."""
        digest = keys.file_digest(file)
        with self._guard:
            if digest not in self._files:
                self._files[digest] = self._client.submit(bytes, file.read_bytes(), key=f"qpipe-file-{digest}")
            return self._files[digest]


def _run_sources(build: Build) -> dict[str, Result]:
    """Runs the code of the model and of the data here, once, so that all workers start from what it gave."""
    wanted = [step for step in _FIRST_STEPS if step.wanted(build.spec)]
    for step in wanted:
        build.need(step)
    return {step.name: build.results[step] for step in wanted if keys.user_code(build.job(step))}


def _inputs(build: Build) -> list[Path]:
    """Lists the files that the spec names, and the modules beside its fixes and metrics, which run on the workers."""
    later = [x for _, x in keys.leaves([build.spec.fixes, build.spec.verify]) if isinstance(x, Reference)]
    neighbours = [
        file for code in later for file in (code.file or code.local_file() or code.folder / "_").parent.glob("*.py")
    ]
    paths = [
        *keys.named_files(build.spec).values(),
        *build.imported_files(),
        *neighbours,
        *runner_files(build.project).values(),
    ]
    return sorted({project.absolute(x) for path in paths for x in _with_contents(path)})


def _with_contents(path: Path) -> list[Path]:
    """Lists a path and all below it, including empty folders, since one may be a class of a data set."""
    return [path, *visible_folders(path), *visible_files(path)] if path.is_dir() else [path]


@functools.lru_cache(8)
def _history_of(sweep: str) -> reruns.History:
    """Holds what a sweep's trials share on a worker, where each has a session of its own."""
    return reruns.History()


def _attempt_on_worker(
    spec: bytes,
    folders: list[str],
    names: list[tuple[str, int]],
    contents: list[bytes],
    given: bytes,
    settings: tuple[Any, ...],
) -> TrialOutcome:
    from distributed import get_worker

    sweep, out, strict, timeout, tools, wanted = settings
    # This worker may have joined after the sweep began.
    _require_toolchain(f"{get_worker().name} ({get_worker().address})", toolchain(tools), wanted)
    with tempfile.TemporaryDirectory(prefix="qpipe-trial-") as name, Session() as session:
        session.history = dataclasses.replace(_history_of(sweep), home=Path(name))
        for folder in folders:
            Path(name, folder).mkdir(parents=True, exist_ok=True)
        for (relative, mode), data in zip([*names, (_SPEC, 0o644)], [*contents, spec], strict=True):
            file = Path(name, relative)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)
            file.chmod(mode)
        results, supplied = pickle.loads(given), dict[Step[Facts], Result]()
        for step in (x for x in _FIRST_STEPS if x.name in results):
            artifact = Artifact(Path(name, _GIVEN, step.name), results[step.name].artifact.identity)
            supplied[step] = dataclasses.replace(results[step.name], artifact=artifact)
        build = Build(project.load(Path(name, _SPEC)), session, strict=strict, timeout=timeout, supplied=supplied)
        outcome = attempt(build, Path(out))
        return dataclasses.replace(outcome, files={name: bytes(content) for name, content in outcome.files.items()})
