"""Annotates the model's lines and writes the job's summary, when qpipe runs under GitHub Actions.

The runner reads commands from both streams. They go to stderr, so that stdout stays what was asked for.
"""

import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from qpipe.errors import QpipeError

if TYPE_CHECKING:
    from qpipe.report.documents import Judged

_IN_MESSAGES = "%\r\n"
_IN_PROPERTIES = "%\r\n:,"
_SHOWN = 10
"""GitHub shows this many annotations of one level for a workflow step, and silently drops the others."""


@dataclass(frozen=True)
class _Annotation:
    title: str
    message: str
    file: str | None = None
    line: int | None = None

    def in_one_line(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line) if part)
        return ": ".join(filter(None, (place, self.title, self.message.partition("\n")[0])))


_by_level: dict[str, list[_Annotation]] = {}


def is_running() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


def defused(text: str) -> str:
    """Replaces each character that would make the runner take the text for a command."""
    if not is_running():
        return text
    return re.sub(r"(?m)^(\s*):(?=:)", "\\1\N{RATIO}", text).replace("##[", "##\N{FULLWIDTH LEFT SQUARE BRACKET}")


def tell_result(result: "Judged", subject: str, file: Path, code: Path | None = None) -> None:
    """Annotates each finding at its line, which is named relative to the folder `code`, or else at `file`."""
    if not is_running():
        return
    from qpipe.report.views import markdown

    for finding in result.findings:
        source = code / finding.origin.file if code and finding.origin and finding.origin.file else None
        place = (source, finding.origin.line) if source and finding.origin and source.is_file() else (file, None)
        notes = (f"note: {detail}" for detail in finding.details)
        lines = finding.message, finding.why and f"why: {finding.why}", *notes, f"help: {finding.hint}"
        _annotate(finding.severity, f"qpipe: {finding.check}", lines, *place)
    _summarize(markdown.result(result, subject))


def tell_error(error: QpipeError) -> None:
    if is_running():
        where = error.location if error.location and os.path.isfile(error.location.file) else None  # noqa: PTH113 (which never raises)
        from qpipe.report.views import markdown

        _summarize(f"### Error\n\n{markdown.text(error.message)}\n")
        lines = error.message, error.hint and f"help: {error.hint}"
        _annotate("error", "qpipe", lines, Path(where.file) if where else None, where.line if where else None)


def tell_regressions(messages: Iterable[str], summary: str) -> None:
    if is_running():
        for message in messages:
            _annotate("error", "qpipe diff", [message])
        _summarize(summary)


def _annotate(
    level: str, title: str, lines: Iterable[str | None], file: Path | None = None, line: int | None = None
) -> None:
    home = os.environ.get("GITHUB_WORKSPACE") or Path.cwd()
    annotation = _Annotation(title, "\n".join(filter(None, lines)), os.path.relpath(file, home) if file else None, line)
    _by_level.setdefault(level, []).append(annotation)


def send_annotations() -> None:
    """Prints the collected annotations. If there are more than GitHub shows, the last one lists the rest."""
    for level in list(_by_level):
        annotations = _by_level.pop(level)
        if len(annotations) > _SHOWN:
            rest = [x.in_one_line() for x in annotations[_SHOWN - 1 :]]
            annotations[_SHOWN - 1 :] = [_Annotation(f"qpipe: {len(rest)} more {level}s", "\n".join(rest))]
        for x in annotations:
            given = {"file": x.file, "line": x.line, "title": x.title}
            properties = (f"{name}={_escaped(str(value), _IN_PROPERTIES)}" for name, value in given.items() if value)
            print(f"::{level} {','.join(properties)}::{_escaped(x.message, _IN_MESSAGES)}", file=sys.stderr)


def _escaped(text: str, characters: str) -> str:
    return "".join(f"%{ord(x):02X}" if x in characters else x for x in text)


def _summarize(markdown: str) -> None:
    if file := os.environ.get("GITHUB_STEP_SUMMARY"):
        with suppress(OSError), Path(file).open("a", encoding="utf-8") as summary:
            summary.write(f"{markdown}\n")
