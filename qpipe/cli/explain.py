from typing import Annotated

import typer

from qpipe.cli import _common as cli


def _names() -> list[str]:
    from qpipe.report import reference

    return [name for _, name, _ in reference.summaries()]


def explain(
    name: Annotated[
        str | None, typer.Argument(help="A check or a fix. Without it, all are listed.", autocompletion=_names)
    ] = None,
    as_json: cli.Json = False,
) -> None:
    """Describe a check or a fix."""
    from qpipe.report import reference, terminal

    with cli.exit_statuses(as_json):
        if as_json:
            everything = [dict(zip(("kind", "name", "summary"), row, strict=True)) for row in reference.summaries()]
            cli.show_json({"format": 1} | (reference.explain(name) if name else {"entries": everything}))
        else:
            cli.show(
                reference.explain(name)["text"].removeprefix("## ").rstrip()
                if name
                else terminal.table(reference.summaries())
            )
