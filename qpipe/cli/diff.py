from pathlib import Path
from typing import Annotated

import typer

from qpipe.cli import _common as cli


def diff(
    first: Annotated[Path, typer.Argument(metavar="A", help="A build's folder, report.json or .pte.")],
    second: Annotated[Path, typer.Argument(metavar="B", help="Another.")],
    as_json: cli.Json = False,
) -> None:
    """Compare two builds: settings, operators, size, memory, cycles and accuracy."""
    from qpipe.report.documents import Report
    from qpipe.report.views import diff

    with cli.exit_statuses(as_json):
        difference = diff.compare(Report.find(first)[0], Report.find(second)[0])
        if as_json:
            cli.show_json(difference)
        else:
            cli.show(diff.render(difference, str(first), str(second)))
