"""A sweep's results as a terminal table, CSV, JSON and a page."""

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
    usual = (name for name in ("top1", "sqnr_db", "npu_cycles", "ram_bytes", "pte_bytes") if _is_measured(name, result))
    return list(dict.fromkeys([*result.objectives, *usual]))


def _is_measured(name: str, result: SweepResult) -> bool:
    return any(trial.metrics.get(name) is not None for trial in result.trials)


def _cell(value: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    if value is None or isinstance(value, int | float):
        return value
    return f"'{text(value)}" if text(value).lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) else text(value)


def as_csv(result: SweepResult) -> bytes:
    metrics, out = [name for name in METRICS if name in result.objectives or _is_measured(name, result)], io.StringIO()
    rows: list[list[Any]] = [
        ["trial", *result.axes, "status", "pareto", *metrics, "warnings", "reason", "pte", "sha256", "spec"]
    ]
    for trial in result.trials:
        files = (trial.pte and trial.pte.path, trial.pte and trial.pte.sha256, trial.spec)
        measured = map(trial.metrics.get, metrics)
        rows.append(
            [
                trial.number,
                *trial.params.values(),
                trial.status,
                trial.pareto,
                *measured,
                trial.warnings,
                trial.reason,
                *files,
            ]
        )
    csv.writer(out).writerows([map(_cell, row) for row in rows])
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
            *(html.number(trial.metrics.get(name)) for name in metrics),
            trial.reason or (terminal.plural(trial.warnings, "warning") if trial.warnings else ""),
        )
        for trial in result.trials
    ]
    table = terminal.table([("", "trial", *result.axes, "status", *metrics, ""), *rows], header=True)
    counts = ", ".join(
        f"{count} {status}" for status, count in Counter(trial.status for trial in result.trials).items()
    )
    goals = ", ".join(f"{goal} {name}" for name, goal in result.objectives.items())
    table.append(
        f"\n\n{counts or 'no trials'}; "
        + (f"* marks the Pareto front for {goals}" if result.passed else "no trial is feasible")
    )
    for name in result.objectives:
        if result.passed and not _is_measured(name, result):
            table.append(f"\nwarning: no trial has the objective {name}", "yellow")
    return table.append(f"\n{display(Path(result.folder, 'results.html'))} has the plot")
