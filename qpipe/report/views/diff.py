"""Compares two builds by their reports."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from rich.text import Text

from qpipe.report.documents import Report
from qpipe.report.flat import flatten
from qpipe.report.gate import all_metrics
from qpipe.report.views import terminal


def _changed(first: Mapping[str, Any], second: Mapping[str, Any], absent: Any = None) -> dict[str, dict[str, Any]]:
    pairs = {key: {"a": first.get(key, absent), "b": second.get(key, absent)} for key in {**first, **second}}
    return {key: pair for key, pair in pairs.items() if pair["a"] != pair["b"]}


def compare(first: Report, second: Report) -> dict[str, Any]:
    """Returns only what differs, in sections."""
    sections: dict[str, Any] = {
        "status": lambda report: {"status": report.status},
        "settings": lambda report: dict(flatten(report.spec)),
        "versions": lambda report: report.versions,
        "metrics": all_metrics,
    }
    counts: dict[str, Any] = {
        "operators": lambda report: Counter(report.operators) + Counter(x.backend for x in report.delegates),
        "fixes": lambda report: {fix.name: len(fix.nodes) for fix in report.fixes},
        "findings": lambda report: Counter(f"{x.severity}[{x.check}]" for x in report.findings),
    }
    return {
        "format": 1,
        "same_program": bool(first.sha256) and first.sha256 == second.sha256,
        **{name: _changed(part(first), part(second)) for name, part in sections.items()},
        **{name: _changed(part(first), part(second), 0) for name, part in counts.items()},
    }


def _shown(value: Any) -> str:
    return "-" if value is None else terminal.number(value)


def _change(name: str, first: Any, second: Any) -> str:
    if not (isinstance(first, int | float) and isinstance(second, int | float)):
        return ""
    is_relative = first and name.endswith(("bytes", "cycles", "macs", "instructions", "_ms"))
    return f"{(second - first) / first:+.1%}" if is_relative else f"{second - first:+.4g}"


def rows(difference: dict[str, Any]) -> list[tuple[str, str, str, str, str]]:
    return [
        (section if index == 0 else "", name, _shown(pair["a"]), _shown(pair["b"]), _change(name, pair["a"], pair["b"]))
        for section, changes in difference.items()
        if isinstance(changes, dict)
        for index, (name, pair) in enumerate(changes.items())
    ]


def verdict(difference: dict[str, Any]) -> str:
    return f"The programs {'are identical' if difference['same_program'] else 'differ'}."


def render(difference: dict[str, Any], first: str, second: str) -> Text:
    found = rows(difference)
    lines = [terminal.table([("", "", first, second, "change"), *found], header=True)] if found else []
    judged = (terminal.outcome("passed" if x.passed else "failed", x.message) for x in difference.get("gate", ()))
    return Text("\n").join([*lines, Text(verdict(difference)), *judged])
