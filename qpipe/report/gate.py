"""Implements `qpipe diff --fail-on`, which limits how much worse than its baseline a build may be."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from pydantic import TypeAdapter, ValidationError

from qpipe.errors import UsageError, suggest
from qpipe.facts import FORWARD, Facts
from qpipe.report.documents import Report
from qpipe.report.metrics import METRICS
from qpipe.spec.fields import Duration, Size

_SYNTAX = re.compile(r"([\w.]+)\s*:\s*([+\-\N{MINUS SIGN}]?)\s*(\d*\.?\d+(?:e-?\d+)?)\s*(%|[a-z]*)", re.IGNORECASE)
_HIGHER_IS_BETTER = ("top1", "score", "agreement", "recall", "_db")


class Judgement(Facts):
    limit: str
    a: int | float | None = None
    b: int | float | None = None
    passed: bool
    message: str


@dataclass(frozen=True)
class RegressionLimit:
    text: str
    metric: str
    """The metric of a method other than `forward` is named `method.metric`."""
    amount: float
    is_relative: bool

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (match := _SYNTAX.fullmatch(text.strip())):
            raise UsageError(
                f'--fail-on cannot be "{text}"', hint="write it like npu_cycles:+2%, ram_bytes:+1KiB or top1:-0.01"
            )
        metric, sign, number, unit = match.groups()
        if (name := metric.rpartition(".")[2]) not in METRICS:
            raise UsageError(f'unknown metric "{name}"', hint=suggest(name, METRICS))
        worse = "-" if metric.endswith(_HIGHER_IS_BETTER) else "+"
        if sign.replace("\N{MINUS SIGN}", "-") not in ("", worse):
            message = f"{metric} is worse when it is {'lower' if worse == '-' else 'higher'}, so {text} limits nothing"
            raise UsageError(message, hint=f"write {metric}:{worse}{number}{unit}")
        return cls(text.strip(), metric, _amount(name, number, unit), unit == "%")

    def judge(self, first: Report, second: Report) -> Judgement:
        before, after = (all_metrics(report).get(self.metric) for report in (first, second))
        if before is None:
            measured = (name for name, value in all_metrics(first).items() if value is not None)
            raise UsageError(f"the baseline has no {self.metric} to compare with", hint=suggest(self.metric, measured))
        if after is None:
            return Judgement(limit=self.text, a=before, passed=False, message=f"{self.metric} is no longer measured")
        worsening = before - after if self.metric.endswith(_HIGHER_IS_BETTER) else after - before
        passed = round(worsening - (self.amount * abs(before) if self.is_relative else self.amount), 9) <= 0
        change = f"{self.metric} went from {round(before, 6):,} to {round(after, 6):,}"
        message = f"{change}, {'within' if passed else 'beyond'} {self.text}"
        return Judgement(limit=self.text, a=before, b=after, passed=passed, message=message)


def _amount(metric: str, number: str, unit: str) -> float:
    if unit in ("", "%") or (unit.lower() == "db" and metric.endswith("_db")):
        return float(number) / 100 if unit == "%" else float(number)
    if metric.endswith("_ms"):
        with suppress(ValidationError):
            return TypeAdapter[float](Duration).validate_python(number + unit)
    if metric.endswith("_bytes"):
        with suppress(ValidationError):
            return TypeAdapter[int](Size).validate_python(number + unit)
    raise UsageError(f'{metric} is not measured in "{unit}"', hint="give a plain number, or a share with %")


def all_metrics(report: Report) -> dict[str, int | float | None]:
    further = ((name, own) for name, own in report.methods.items() if name != FORWARD)
    return report.metrics | {f"{name}.{key}": value for name, own in further for key, value in own.metrics.items()}


def judge(limits: Iterable[RegressionLimit], first: Report, second: Report) -> Iterator[Judgement]:
    """Judges each limit. A build that failed its checks fails here too, whatever its figures."""
    if not second.passed:
        yield Judgement(limit="status", passed=False, message="the build failed its checks")
    yield from (limit.judge(first, second) for limit in limits)
