"""Under GitHub Actions: annotations at the model's lines, and the job's summary. Elsewhere, nothing.

The runner reads commands from both streams. They go to stderr, so that stdout stays what was asked for.
"""

import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from qpipe.errors import QpipeError

if TYPE_CHECKING:
    from qpipe.report.documents import Judged

_IN_MESSAGES = "%\r\n"
_IN_PROPERTIES = "%\r\n:,"


def is_running() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


def defused(text: str) -> str:
    """Of the same length, with nothing that the runner would take for a command."""
    if not is_running():
        return text
    return re.sub(r"(?m)^(\s*):(?=:)", "\\1\N{RATIO}", text).replace("##[", "##\N{FULLWIDTH LEFT SQUARE BRACKET}")


def tell_result(result: "Judged", subject: str, file: Path, code: Path | None = None) -> None:
    """`code` is the folder that origins are named from. A finding with no line there is shown at `file`."""
    if not is_running():
        return
    from qpipe.report.views import markdown

    for finding in result.findings:
        source = code / finding.origin.file if code and finding.origin and finding.origin.file else None
        place = (source, finding.origin.line) if source and finding.origin and source.is_file() else (file, None)
        lines = finding.message, finding.why and f"why: {finding.why}", f"help: {finding.hint}"
        _annotate(finding.severity, f"qpipe: {finding.check}", lines, *place)
    _summarize(markdown.result(result, subject))


def tell_error(error: QpipeError) -> None:
    if is_running():
        where = error.location if error.location and os.path.isfile(error.location.file) else None  # noqa: PTH113 (which never raises)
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
    given = {"file": file and os.path.relpath(file, home), "line": line, "title": title}
    properties = ",".join(f"{name}={_escaped(str(value), _IN_PROPERTIES)}" for name, value in given.items() if value)
    message = _escaped("\n".join(filter(None, lines)), _IN_MESSAGES)
    print(f"::{level} {properties}::{message}", file=sys.stderr)


def _escaped(text: str, characters: str) -> str:
    return "".join(f"%{ord(x):02X}" if x in characters else x for x in text)


def _summarize(markdown: str) -> None:
    if file := os.environ.get("GITHUB_STEP_SUMMARY"):
        with suppress(OSError), Path(file).open("a", encoding="utf-8") as summary:
            summary.write(f"{markdown}\n")
