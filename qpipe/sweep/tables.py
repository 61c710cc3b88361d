"""Writes a sweep's results as a terminal table, CSV, JSON and an HTML page."""

import csv
import io
import json
from collections import Counter
from pathlib import Path
from typing import Any

from rich.text import Text

from qpipe.outputs.folder import Folder
from qpipe.report.metrics import METRICS
from qpipe.report.views import html, terminal
from qpipe.sweep import plot
from qpipe.sweep.results import RESULTS, SweepResult
from qpipe.text import display

FILES = ("results.csv", "results.html", RESULTS)


def text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _headline_metrics(result: SweepResult) -> list[str]:
    accuracy = "top1" if result.is_measured("top1") else "agreement"
    usual = filter(result.is_measured, (accuracy, "sqnr_db", "npu_cycles", "cpu_cycles", "ram_bytes", "pte_bytes"))
    return list(dict.fromkeys([*result.objectives, *usual]))


def _cell(value: Any) -> Any:
    """Puts an apostrophe before text that starts like a formula, which a spreadsheet would otherwise run."""
    if value is None or isinstance(value, int | float):
        return value
    return f"'{text(value)}" if text(value).lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) else text(value)


def as_csv(result: SweepResult) -> bytes:
    metrics = [name for name in METRICS if name in result.objectives or result.is_measured(name)]
    writer = csv.writer(out := io.StringIO())
    header = "trial", *result.axes, "status", "pareto", *metrics, "warnings", "reason", "pte", "sha256", "spec"
    writer.writerow(map(_cell, header))
    for trial in result.trials:
        outcome = trial.status, trial.pareto, *map(trial.metrics.get, metrics), trial.warnings, trial.reason
        files = trial.pte and trial.pte.path, (program := trial.pte or trial.sources) and program.sha256, trial.spec
        writer.writerow(map(_cell, (trial.number, *trial.params.values(), *outcome, *files)))
    return out.getvalue().encode("ascii" if out.getvalue().isascii() else "utf-8-sig")  # Excel needs the mark


def write(result: SweepResult) -> None:
    page = html.page("sweep", result=result, metrics=_headline_metrics(result), plot=plot.draw(result), text=text)
    contents = as_csv(result), page.encode(), result.model_dump_json(indent=2).encode() + b"\n"
    Folder(Path(result.folder)).write(dict(zip(FILES, contents, strict=True)))


def summary(result: SweepResult) -> Text:
    metrics = _headline_metrics(result)
    rows = [
        (
            *("*" if trial.pareto else "", trial.number, *map(text, trial.params.values()), trial.status),
            *(terminal.number(trial.metrics.get(name)) for name in metrics),
            trial.reason or (terminal.plural(trial.warnings, "warning") if trial.warnings else ""),
        )
        for trial in result.trials
    ]
    table = terminal.table([("", "trial", *result.axes, "status", *metrics, ""), *rows], header=True)
    statuses = Counter(trial.status for trial in result.trials)
    counts = ", ".join(f"{count} {status}" for status, count in statuses.items()) or "no trials"
    goals = ", ".join(f"{goal} {name}" for name, goal in result.objectives.items())
    legend = f"* marks the Pareto front for {goals}" if result.passed else "no trial is feasible"
    table.append(f"\n\n{counts}; {legend}")
    for name in result.objectives:
        if result.passed and not result.is_measured(name):
            table.append(f"\nwarning: no trial has the objective {name}", "yellow")
    return table.append(f"\n{display(Path(result.folder, 'results.html'))} has the plot")
