from pathlib import Path
from typing import Annotated

import typer

from qpipe.cli import _common as cli
from qpipe.errors import UsageError


def run(
    build: Annotated[Path, typer.Argument(metavar="BUILD", help="A build's folder, .pte or spec.", show_default=False)],
    data: Annotated[
        Path | None, typer.Argument(metavar="INPUT", help="Samples, in any format that `data:` takes.")
    ] = None,
    data_option: Annotated[
        Path | None, typer.Option("--input", "-i", metavar="INPUT", help="The same, as an option.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option("--out", "--output", "-o", metavar="F.npz", help="Save the outputs.")
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Give quantized outputs as their integer codes.")] = False,
    columns: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="The CSV columns or the arrays that make the inputs.")
    ] = None,
    header: Annotated[
        bool | None, typer.Option("--header/--no-header", help="Whether a CSV file's first row names its columns.")
    ] = None,
    codes: Annotated[
        bool | None,
        typer.Option("--codes/--no-codes", help="Whether data of a quantized input's own type holds its codes."),
    ] = None,
    method: cli.Method = None,
    verbose: cli.Verbose = False,
    as_json: cli.Json = False,
) -> None:
    """Run a finished build on the host."""
    from qpipe.outputs import finished
    from qpipe.pipeline.session import Session

    with Session(progress=cli.progress(verbose)) as session:
        if not (inputs := data or data_option) and not method:
            raise UsageError("there is no input to run it on", hint="qpipe run BUILD INPUT")
        names = [name.strip() for name in columns.split(",")] if columns else []
        result = finished.infer(build, inputs, out, raw, session, method, columns=names, header=header, codes=codes)
        if as_json:
            cli.show_json(result.document())
        else:
            cli.show(result.render())
