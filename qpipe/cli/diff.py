from pathlib import Path
from typing import Annotated

import typer

from qpipe.cli import _actions as actions
from qpipe.cli import _common as cli
from qpipe.errors import UsageError


def diff(
    first: Annotated[Path, typer.Argument(metavar="A", help="A build's folder, report.json or .pte.")],
    second: Annotated[Path, typer.Argument(metavar="B", help="Another.")],
    fail_on: Annotated[
        list[str] | None,
        typer.Option(
            metavar="METRIC:CHANGE", help="Exit 1 if B is worse by more, as in npu_cycles:+2%; may be repeated."
        ),
    ] = None,
    as_markdown: Annotated[bool, typer.Option("--markdown", help="Print it for a pull request.")] = False,
    as_json: cli.Json = False,
) -> None:
    """Compare two builds: settings, operators, size, memory, cycles and accuracy."""
    from qpipe.report import builds, gate
    from qpipe.report.views import diff, markdown

    if as_markdown and as_json:
        raise UsageError("--markdown and --json exclude each other")
    limits = list(map(gate.RegressionLimit.parse, fail_on or ()))
    # Only the gate has to know whether a file that the user names is still the latest build's.
    find = builds.latest_report if limits or second.is_dir() else builds.report_of
    reports = builds.report_of(first), find(second)
    judgements = list(gate.judge(limits, *reports)) if limits else []
    difference = diff.compare(*reports) | ({"gate": judgements} if limits else {})
    page = markdown.difference(difference, str(first), str(second))
    if as_json:
        cli.show_json(difference)
    else:
        cli.show(page if as_markdown else diff.render(difference, str(first), str(second)))
    regressions = [judgement.message for judgement in judgements if not judgement.passed]
    actions.tell_regressions(regressions, page)
    raise typer.Exit(int(bool(regressions)))
