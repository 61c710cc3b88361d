from pathlib import Path
from typing import Annotated

import typer

from qpipe.cli import _common as cli


def merge(
    shards: Annotated[list[Path], typer.Argument(metavar="SHARD...", help="Each shard's folder, or its results.json.")],
    out: cli.Out = None,
    as_json: cli.Json = False,
) -> None:
    """Join the shards of a sweep into one result."""
    from qpipe.pipeline.project import absolute
    from qpipe.sweep import merge, tables
    from qpipe.sweep.results import SweepResult

    result = merge.merge(shards, absolute(out or Path("build", SweepResult.read(shards[0]).name)))
    if as_json:
        cli.show_json(result)
    else:
        cli.show(tables.summary(result))
    raise typer.Exit(int(not result.passed))
