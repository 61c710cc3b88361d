"""Holds a sweep's results and finds its Pareto front. The keys are public: add to them, and never rename one."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ValidationError

from qpipe.errors import UsageError
from qpipe.facts import Facts
from qpipe.report.documents import PteFile, SourceFiles

RESULTS = "results.json"
Direction = Literal["max", "min"]
Status = Literal["passed", "infeasible", "invalid", "crashed", "timeout"]


class Trial(Facts):
    number: int
    params: dict[str, Any]
    status: Status
    reason: str | None = None
    warnings: int = 0
    pte: PteFile | None = None
    sources: SourceFiles | None = None
    """A standalone program's files are beside its `spec`."""
    spec: str | None = None
    """`qpipe build` makes the same bytes from this file."""
    metrics: dict[str, int | float | None] = {}
    pareto: bool = False


class SweepResult(Facts):
    """Holds the result of `qpipe sweep`."""

    format: Literal[1] = 1
    status: Literal["passed", "failed", "interrupted"]
    name: str
    folder: str
    digest: str
    shard: tuple[int, int] | None = None
    axes: list[str]
    objectives: dict[str, Direction]
    trials: list[Trial]

    @property
    def passed(self) -> bool:
        """Tells whether any trial is feasible."""
        return self.status == "passed"

    def with_trials(self, trials: list[Trial]) -> Self:
        best = pareto_front(trials, self.objectives)
        in_order = sorted(trials, key=lambda trial: trial.number)
        marked = [trial.model_copy(update={"pareto": trial.number in best}) for trial in in_order]
        return self.model_copy(update={"trials": marked, "status": "passed" if best else "failed"})

    def is_measured(self, metric: str) -> bool:
        return any(trial.metrics.get(metric) is not None for trial in self.trials)

    @classmethod
    def read(cls, path: Path) -> Self:
        file = path / RESULTS if path.is_dir() else path
        try:
            return cls.model_validate_json(file.read_bytes())
        except OSError as error:
            raise UsageError(f"cannot read {file}: {error.strerror}") from None
        except ValidationError as error:
            raise UsageError(f"{file} does not hold a sweep's results: {error.errors()[0]['msg']}") from None


def costs(trial: Trial, objectives: dict[str, Direction]) -> tuple[float, ...]:
    """Turns the objectives into costs to minimize. A metric that the trial lacks costs infinitely much."""
    values = (trial.metrics.get(name) if trial.status == "passed" else None for name in objectives)
    return tuple(
        float("inf") if x is None else x if goal == "min" else -x
        for x, goal in zip(values, objectives.values(), strict=True)
    )


def pareto_front(trials: list[Trial], objectives: dict[str, Direction]) -> set[int]:
    """Finds the feasible trials that no other matches in every objective and beats in one."""
    front: list[tuple[tuple[float, ...], int]] = []
    # In this order, whatever beats a trial comes before it.
    for cost, number in sorted((costs(x, objectives), x.number) for x in trials if x.status == "passed"):
        if not any(other != cost and all(x <= y for x, y in zip(other, cost, strict=True)) for other, _ in front):
            front.append((cost, number))
    return {number for _, number in front}
