"""Runs a sweep.

Trials need no scheduler of their own to share work. Each runs in a thread, a lock on each cache key lets one of them
do a step while the others wait for it, and the session lets only so many steps use a core at once.
"""

import dataclasses
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from qpipe.errors import UsageError
from qpipe.outputs.folder import Folder
from qpipe.pipeline.builder import Build
from qpipe.pipeline.session import Session
from qpipe.sweep import cluster, tables, tpe
from qpipe.sweep.results import RESULTS, SweepResult, Trial
from qpipe.sweep.space import Point, Space
from qpipe.sweep.trial import SPEC, TrialOutcome, attempt, standalone_spec

_THREADS = 64
"""Most threads wait for a shared step, and the few that do not have to be enough to fill the cores."""


def trial_folder(out: Path, number: int) -> Path:
    return out / "trials" / f"{number:04d}"


def _shard(text: str | None, space: Space) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d{1,6})/(\d{1,6})", text)) or not 1 <= int(match[1]) <= int(match[2]):
        raise UsageError(f'--shard is "{text}"', hint="write it as I/N, with I from 1 to N")
    if space.spec.search.kind == "tpe":
        raise UsageError(
            "a tpe search cannot be sharded, since each trial depends on those before", hint="use --scheduler"
        )
    return int(match[1]), int(match[2])


def run(
    space: Space, out: Path, session: Session, *, scheduler: str | None, shard: str | None, strict: bool
) -> SweepResult:
    part, points, spec = _shard(shard, space), space.points(), space.spec
    if "objectives" not in spec.model_fields_set and any(
        x.project and x.project.spec.target.is_standalone for x in points
    ):
        spec = spec.model_copy(update={"objectives": {"sqnr_db": "max", "flash_bytes": "min"}})
        space = dataclasses.replace(space, spec=spec)
    if part:  # a shard takes consecutive points, since neighbours share the most work
        points = points[len(points) * (part[0] - 1) // part[1] : len(points) * part[0] // part[1]]
    Folder(out, RESULTS).require_free(tables.FILES)
    empty = SweepResult(
        status="failed",
        name=space.name,
        folder=str(out),
        digest=space.digest,
        shard=part,
        axes=list(spec.axes),
        objectives=spec.objectives,
        trials=[],
    )
    with cluster.connect(scheduler, session, points) if scheduler else nullcontext(attempt) as execute:
        sweep = _Sweep(space, out, session, execute, strict, len(points))
        try:
            if spec.search.kind == "tpe":
                tpe.search(space, sweep.build)
            else:
                sweep.build(points)
        except KeyboardInterrupt:
            tables.write(empty.with_trials(sweep.trials).model_copy(update={"status": "interrupted"}))
            raise
    result = empty.with_trials(sweep.trials)
    tables.write(result)
    current = {trial_folder(out, trial.number) for trial in result.trials if trial.spec}
    for stale in set(out.glob("trials/*/")) - current:
        Folder(stale).clear()
    return result


@dataclass
class _Sweep:
    space: Space
    out: Path
    session: Session
    execute: Callable[[Build, Path], TrialOutcome]
    strict: bool
    total: int
    trials: list[Trial] = field(default_factory=list)
    _guard: threading.Lock = field(default_factory=threading.Lock)

    def build(self, points: list[Point]) -> list[Trial]:
        with ThreadPoolExecutor(_THREADS) as threads:
            futures = [threads.submit(self._build, point) for point in points]
            try:
                for future in as_completed(futures):
                    future.result()
            except BaseException:
                self.session.cancelled.set()
                threads.shutdown(cancel_futures=True)
                raise
        return [future.result() for future in futures]

    def _build(self, point: Point) -> Trial:
        trial = Trial(number=point.number, params=point.params, status="invalid", reason=point.why_invalid)
        if point.project:
            folder = trial_folder(self.out, point.number)
            build = Build(point.project, self.session, strict=self.strict, timeout=self.space.spec.timeout)
            outcome = self.execute(build, folder)
            Folder(folder).write({SPEC: standalone_spec(point.project), **outcome.files})
            trial = trial.model_copy(
                update={"status": outcome.status, "reason": outcome.reason, "spec": str(folder / SPEC)}
            )
            if report := outcome.report:
                warnings = sum(finding.severity == "warning" for finding in report.findings)
                program = {"pte": report.pte, "sources": report.sources}
                trial = trial.model_copy(update=program | {"metrics": report.metrics, "warnings": warnings})
        with self._guard:
            self.trials.append(trial)
            params = " ".join(f"{axis}={tables.text(value)}" for axis, value in trial.params.items())
            self.session.progress.say(f"[{len(self.trials)}/{self.total}] {trial.status}: {params}")
        return trial
