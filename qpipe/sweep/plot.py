"""Lay out the trade-off plot."""

import math
from dataclasses import dataclass

from qpipe.sweep.results import SweepResult, Trial

WIDTH, HEIGHT = 1000, 380
_LEFT, _RIGHT, _TOP, _BOTTOM = 84, 970, 20, 326


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    step: float
    start: int
    end: int

    @classmethod
    def spanning(cls, title: str, values: list[float], start: int, end: int) -> "Axis":
        """Ticks fall on 1, 2 or 5 times a power of ten."""
        span = max(values) - min(values) or abs(values[0]) / 10 or 1
        power = 10 ** math.floor(math.log10(span / 6))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= span / 6)
        return cls(
            title,
            math.floor(min(values) / step - 0.1) * step,
            math.ceil(max(values) / step + 0.1) * step,
            step,
            start,
            end,
        )

    def at(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        values = (self.low + index * self.step for index in range(round((self.high - self.low) / self.step) + 1))
        return [(self.at(value), f"{value:,.{max(0, -math.floor(math.log10(self.step)))}f}") for value in values]


@dataclass(frozen=True)
class Plot:
    x: Axis
    y: Axis
    dots: list[tuple[float, float, Trial]]
    """The Pareto front comes last, so that it is drawn on top."""
    labels: list[tuple[float, float, str]]
    front: str
    """As the points of a polyline. With more than two objectives the front is no curve, and this is empty."""


def draw(result: SweepResult) -> Plot | None:
    """The first objective against the second, or against the trial's number."""
    names = [name for name in result.objectives if any(trial.metrics.get(name) is not None for trial in result.trials)]
    pairs = [
        (trial.metrics.get(names[1]) if names[1:] else trial.number, trial.metrics.get(names[0]), trial)
        for trial in sorted(result.trials, key=lambda trial: (trial.pareto, trial.status == "passed"))
        if names
    ]
    if not (measured := [(x, y, trial) for x, y, trial in pairs if x is not None and y is not None]):
        return None
    titles = [f"{name} ({'higher' if result.objectives[name] == 'max' else 'lower'} is better)" for name in names] + [
        "trial"
    ]
    across = Axis.spanning(titles[1], [x for x, _, _ in measured], _LEFT, _RIGHT)
    up = Axis.spanning(titles[0], [y for _, y, _ in measured], _BOTTOM, _TOP)
    dots = [(across.at(x), up.at(y), trial) for x, y, trial in measured]
    best: dict[tuple[float, float], list[str]] = {}
    for x, y, trial in dots:
        if trial.pareto:
            best.setdefault((x, y), []).append(str(trial.number))
    labels = [
        (x, y, ", ".join(numbers[:4]) + ("…" if len(numbers) > 4 else "")) for (x, y), numbers in sorted(best.items())
    ]
    return Plot(across, up, dots, labels, " ".join(f"{x},{y}" for x, y, _ in labels) if len(names) == 2 else "")
