"""Renders results as Markdown, for a pull request or a job's summary."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from qpipe.report.documents import Judged, Report
from qpipe.report.views import diff, terminal
from qpipe.text import printable

_MOST_FINDINGS = 50


def text(value: object) -> str:
    """Formats a value as code, in which nothing becomes a tag, a link, a mention or an issue's number."""
    if not (plain := " ".join(printable(str(value)).split())):
        return ""
    fence = "`" * (1 + max(map(len, re.findall(r"`+", plain)), default=0))
    space = " " if "`" in plain else ""
    return f"{fence}{space}{plain}{space}{fence}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join("| " + " | ".join(re.sub(r"\\*\|", r"\\|", cell) for cell in line) + " |" for line in lines)


def result(judged: Judged, subject: str) -> str:
    parts = [f"### {judged.status.capitalize()}: {text(subject)}"]
    if judged.findings:
        shown = judged.findings[:_MOST_FINDINGS]
        rows = ((x.severity, text(x.check), text(x.message), text(x.origin or ""), text(x.hint)) for x in shown)
        parts.append(table(("Severity", "Check", "Finding", "Where", "Help"), rows))
        details = dict.fromkeys(f"- {text(x.check)}: {text(detail)}" for x in shown for detail in x.details)
        parts += ["\n".join(details)] if details else []
        parts += [f"And {len(judged.findings) - len(shown)} more."] if len(shown) < len(judged.findings) else []
    if isinstance(judged, Report):
        parts.append(table(("", ""), ((label, text(value)) for label, value in terminal.summary_rows(judged))))
    return "\n\n".join(parts) + "\n"


def difference(found: dict[str, Any], first: str, second: str) -> str:
    parts = [f"### {text(second)} against {text(first)}", diff.verdict(found)]
    if judgements := found.get("gate"):
        parts.append("\n".join(f"- {'Passed' if x.passed else '**Failed**'}: {text(x.message)}" for x in judgements))
    if rows := diff.rows(found):
        cells = ((section, text(name), text(a), text(b), change) for section, name, a, b, change in rows)
        parts.append(table(("", "", "Before", "After", "Change"), cells))
    return "\n\n".join(parts) + "\n"
