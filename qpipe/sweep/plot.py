"""Lays out the trade-off plot."""

from dataclasses import dataclass

from qpipe.report.views import axes
from qpipe.report.views.axes import PlotAxis
from qpipe.sweep.results import SweepResult, Trial


@dataclass(frozen=True)
class Plot:
    x: PlotAxis
    y: PlotAxis
    dots: list[tuple[float, float, Trial]]
    """The Pareto front comes last, so that it is drawn on top."""
    labels: list[tuple[float, float, str]]
    front: str
    """This holds the points of a polyline. It is empty unless the front is a curve, which takes two objectives."""


def draw(result: SweepResult) -> Plot | None:
    """Plots the first objective against the second, or else against the trial's number."""
    names = list(filter(result.is_measured, result.objectives))
    pairs = [
        (trial.metrics.get(names[1]) if names[1:] else trial.number, trial.metrics.get(names[0]), trial)
        for trial in sorted(result.trials, key=lambda trial: (trial.pareto, trial.status == "passed"))
        if names
    ]
    if not (measured := [(x, y, trial) for x, y, trial in pairs if x is not None and y is not None]):
        return None
    titles = [f"{name} ({'higher' if result.objectives[name] == 'max' else 'lower'} is better)" for name in names]
    across = axes.across(titles[1] if names[1:] else "trial", [x for x, _, _ in measured])
    up = axes.up(titles[0], [y for _, y, _ in measured])
    dots = [(across.at(x), up.at(y), trial) for x, y, trial in measured]
    best: dict[tuple[float, float], list[str]] = {}
    for x, y, trial in dots:
        if trial.pareto:
            best.setdefault((x, y), []).append(str(trial.number))
    labels = [
        (x, y, ", ".join(numbers[:4]) + ("…" if len(numbers) > 4 else "")) for (x, y), numbers in sorted(best.items())
    ]
    return Plot(across, up, dots, labels, " ".join(f"{x},{y}" for x, y, _ in labels) if len(names) == 2 else "")
