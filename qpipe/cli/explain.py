from typing import Annotated

import typer

from qpipe.cli import _common as cli


def _names() -> list[str]:
    from qpipe.manual import explain as pages

    return [name for _, name, _ in pages.summaries()]


def explain(
    name: Annotated[
        str | None, typer.Argument(help="A check or a fix. Without it, all are listed.", autocompletion=_names)
    ] = None,
    as_json: cli.Json = False,
) -> None:
    """Describe a check or a fix."""
    from qpipe.manual import explain as pages
    from qpipe.report.views import terminal

    if as_json:
        everything = [dict(zip(("kind", "name", "summary"), row, strict=True)) for row in pages.summaries()]
        cli.show_json({"format": 1} | (pages.explain(name) if name else {"entries": everything}))
    else:
        cli.show(
            pages.explain(name)["text"].removeprefix("## ").rstrip() if name else terminal.table(pages.summaries())
        )
