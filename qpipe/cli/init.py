from pathlib import Path
from typing import Annotated

import typer

from qpipe.cli import _common as cli
from qpipe.errors import UsageError


def init(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="The model, such as model.py:Net or timm:resnet18.")],
    target: Annotated[
        str, typer.Option("--target", "-t", metavar="NAME", autocompletion=cli.target_names)
    ] = "ethos-u55-128",
    shapes: Annotated[
        list[str] | None, typer.Option("--input", metavar="1,3,96,96", help="An input's shape; may be repeated.")
    ] = None,
    weights: Annotated[Path | None, typer.Option(metavar="FILE", help="A checkpoint.")] = None,
    data: Annotated[Path | None, typer.Option(metavar="PATH", help="Calibration samples.")] = None,
    out: Annotated[Path, typer.Option("--out", "-o", metavar="FILE", help="The spec to write.")] = Path("qpipe.yaml"),
    as_json: cli.Json = False,
) -> None:
    """Write a commented starter spec."""
    from qpipe.cli._starter import starter

    text = starter(source, target, shapes or [], weights, data, out)
    try:
        with out.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise UsageError(f"cannot write {out}: {error.strerror}", hint="choose another --out") from None
    if as_json:
        cli.show_json({"format": 1, "status": "passed", "spec": str(out)})
    else:
        cli.show(f"wrote {out}; look it over, then run `qpipe build {out}`")
