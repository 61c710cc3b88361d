from typing import Annotated

import typer

from qpipe.cli import _common as cli
from qpipe.errors import UsageError, suggest


def schema(
    kind: Annotated[str, typer.Argument(help="spec, sweep or report.")] = "spec", as_json: cli.Json = False
) -> None:
    """Print a JSON Schema."""
    from qpipe.manual.schemas import SCHEMAS

    if kind not in SCHEMAS:
        raise UsageError(f'there is no schema "{kind}"', hint=suggest(kind, SCHEMAS))
    cli.show_json(SCHEMAS[kind]())
