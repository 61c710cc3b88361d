"""Offers the commands to Python. Failed checks are in the result; any other failure raises a `QpipeError`."""

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from qpipe.cache import builds
from qpipe.checks import Evidence, judge
from qpipe.errors import QpipeError, StageError, UsageError
from qpipe.facts import requirements
from qpipe.facts.numerics import ExpectationFacts
from qpipe.jobs import Expect
from qpipe.outputs import lock_file, publish, refusal
from qpipe.outputs.folder import Folder
from qpipe.pipeline import audit, project
from qpipe.pipeline.builder import Build
from qpipe.pipeline.session import Progress, Session
from qpipe.pipeline.tuner import Tuner
from qpipe.report.builds import LOG
from qpipe.report.documents import REJECTED, Audit, PteFile, Report
from qpipe.spec import merging, reader
from qpipe.spec.target_section import TargetSpec
from qpipe.spec.validate import validate
from qpipe.sweep.results import SweepResult
from qpipe.text import display

__all__ = ["Audit", "Report", "SweepResult", "build", "check", "sweep"]

StrPath = str | os.PathLike[str]
Settings = Mapping[str, Any] | Iterable[str]
"""Settings are values by dotted key, or `KEY=VALUE` texts as `--set` takes them."""


def _texts(settings: Settings) -> list[str]:
    if isinstance(settings, Mapping):
        return [f"{key}={json.dumps(value, default=os.fspath, ensure_ascii=False)}" for key, value in settings.items()]
    return [settings] if isinstance(settings, str) else list(settings)


def build(
    spec: StrPath,
    *,
    out: StrPath | None = None,
    set: Settings = (),
    strict: bool = False,
    cache: bool = True,
    lock: bool = False,
    locked: bool = False,
    jobs: int | None = None,
    dump_graphs: StrPath | None = None,
) -> Report:
    """Compiles and verifies a spec, into `out` or else `build/<name>`."""
    settings = _texts(set)
    with refusal.while_loading([Path(spec)], settings, Path(out) if out else None):
        loaded = project.load(spec, settings)
    with Session(cache=cache, jobs=jobs) as session:
        work, folder = Build(loaded, session, strict=strict, dump=bool(dump_graphs)), Path("build", loaded.spec.name)
        return finish(work, Path(out or folder), lock, locked, Path(dump_graphs) if dump_graphs else None)


def finish(work: Build, out: Path, lock: bool = False, locked: bool = False, dumps: Path | None = None) -> Report:
    """Runs a build and writes its files. Whatever can refuse it cheaply does so first."""
    out = project.absolute(out)
    with refusal.while_building(out, work.spec.name):
        return _finish(work, out, lock, locked, dumps)


def _finish(work: Build, out: Path, lock: bool, locked: bool, dumps: Path | None) -> Report:
    if lock and locked:
        hint = "--lock writes the lock file; --locked checks it"
        raise UsageError("--lock and --locked exclude each other", hint=hint)
    lock_path = work.project.path.with_suffix(".lock")
    if dumps:
        Folder(dumps).require_free([])
    if expected := lock_file.read(lock_path) if locked else None:
        expected.require(work, lock_path)
    if lock:
        lock_file.require_replaceable(lock_path)
    tuner = Tuner(work, expected.precision, expected.search, is_locked=True) if expected else Tuner(work)
    try:
        work = tuner.tune()
        verdict = work.run()
        if expected:
            expected.require(work, lock_path)
        report, files = publish.render(work, work.on_the_board(verdict), out)
    except StageError as error:
        with suppress(QpipeError):
            publish.write(out, publish.crash_files(tuner.build, error))
            error.hint = (error.hint or "").replace("build.log", display(out / REJECTED / LOG)) or None
            if dumps:
                publish.write_dumps(dumps, tuner.build.dumps(error))
        raise
    finally:
        builds.record(work.session.store, work.project.path, work.project.settings, work.entries())
    publish.write(out, files, report.name)
    if dumps:
        publish.write_dumps(dumps, work.dumps())
    if lock and report.passed:
        lock_file.write(lock_path, lock_file.describe(work))
    return report


def check(
    pte: StrPath,
    target: str,
    *,
    data: StrPath | None = None,
    set: Settings = (),
    strict: bool = False,
    progress: Progress | None = None,
    method: str | None = None,
) -> Audit:
    """Audits every method of a .pte from any source. `data` is for `method`, and `set` for `target` and `checks`."""
    name = reader.parse(json.dumps(target, ensure_ascii=False), "--target", Path.cwd())
    tree = merging.apply_settings(name.holding({"target": {"name": name}}), _texts(set))
    if others := [node for key, node in tree.items() if key not in ("target", "checks")]:
        raise UsageError("a file has only a target and checks to set", location=others[0].location)
    evidence = Evidence(validate(TargetSpec, tree.value["target"], ("target",)))
    checks, path = project.configure_checks(tree), project.absolute(pte)
    with Session(progress=progress) as session:
        evidence.add(program := audit.with_streams_run(path, audit.read(path, session), session))
        method = program.choose(method)
        if data is not None:
            job = Expect(data=project.absolute(data), method=method, **audit.execution(path, program, session))
            evidence.add(session.run(job, "verify").artifact.facts(ExpectationFacts))
    verdict = judge(checks, evidence, strict)
    return Audit(
        status="passed" if verdict.passed else "failed",
        checks=verdict.checks,
        findings=verdict.findings,
        requires=requirements.of(program),
        pte=PteFile(path=str(path), sha256=program.sha256, bytes=program.bytes),
        target=evidence.target.name,
    )


def sweep(
    spec: StrPath,
    *,
    out: StrPath | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    shard: str | None = None,
    strict: bool = False,
    cache: bool = True,
    progress: Progress | None = None,
) -> SweepResult:
    """Builds the variants that a sweep spec describes, into `out` or else `build/<name>`."""
    from qpipe.sweep import runner, space

    loaded = space.load(project.absolute(spec))
    folder = project.absolute(out or Path("build", loaded.name))
    with Session(cache=cache, jobs=jobs, progress=progress) as session:
        try:
            return runner.run(loaded, folder, session, scheduler=scheduler, shard=shard, strict=strict)
        finally:
            builds.record(session.store, project.absolute(spec), [shard] if shard else [], session.entries)
