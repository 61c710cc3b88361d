"""Lays out the trade-off plot."""

from qpipe.report.views import axes
from qpipe.sweep.results import SweepResult


def draw(result: SweepResult) -> axes.Plot | None:
    """Plots the first objective against the second, or else against the trial's number."""
    names = list(filter(result.is_measured, result.objectives))
    pairs = [
        (trial.metrics.get(names[1]) if names[1:] else trial.number, trial.metrics.get(names[0]), trial)
        for trial in sorted(result.trials, key=lambda trial: (trial.pareto, trial.status == "passed"))  # best on top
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
    front = labels if len(names) == 2 else []  # only two objectives make it a curve
    return axes.Plot(across, up, dots, " ".join(f"{x},{y}" for x, y, _ in front), labels)
