from pathlib import Path
from typing import Annotated

import typer

from qpipe.cli import _actions as actions
from qpipe.cli import _common as cli


def check(
    pte: cli.PteArgument,
    target: Annotated[
        str,
        typer.Option(
            "--target", "-t", metavar="NAME", help="The hardware that it is to run on.", autocompletion=cli.target_names
        ),
    ],
    data: Annotated[Path | None, typer.Option(metavar="F.npz", help="Arrays input_0, ... and expected_0, ...")] = None,
    method: cli.Method = None,
    settings: cli.Set = None,
    strict: cli.Strict = False,
    verbose: cli.Verbose = False,
    as_json: cli.Json = False,
) -> None:
    """Audit a .pte from any source."""
    from qpipe import api
    from qpipe.report.views import terminal

    result = api.check(
        pte,
        target,
        data=data,
        method=method,
        set=settings or (),
        strict=strict,
        progress=cli.progress(True) if verbose else None,
    )
    subject = f"{pte.name} for {result.target}"
    if as_json:
        cli.show_json(result)
    else:
        for text in (*terminal.findings(result.findings), terminal.verdict(result, subject)):
            cli.show(text)
        for row in terminal.requirements(result):
            cli.show(terminal.table([row], indent="  "))
        cli.show(terminal.table(((x.name, x.status, x.reason or "") for x in result.checks), indent="  "))
    actions.tell_result(result, subject, pte)
    raise typer.Exit(int(not result.passed))
