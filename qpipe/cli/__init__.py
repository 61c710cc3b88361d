"""Assembles the command line. Each command has a file, and imports what it needs late, so that start-up is quick."""

import atexit
import gc
import sys
from typing import Annotated

import typer

from qpipe.cli import (
    build,
    cache,
    check,
    diff,
    doctor,
    explain,
    init,
    inspect,
    merge,
    plan,
    run,
    schema,
    sweep,
    targets,
    trace,
    validate,
)
from qpipe.cli._common import with_exit_status
from qpipe.errors import ToolError
from qpipe.host import platforms

app = typer.Typer(
    name="qpipe",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

for _panel, _commands in {
    "Build": (init.init, validate.validate, plan.plan, build.build, sweep.sweep, merge.merge),
    "Examine": (check.check, inspect.inspect, run.run, trace.trace, diff.diff),
    "Look up": (explain.explain, targets.targets, schema.schema, doctor.doctor),
}.items():
    for _command in _commands:
        app.command(rich_help_panel=_panel)(with_exit_status(_command))
_cache = typer.Typer(help="Manage the cache.", no_args_is_help=True)
for _subcommand in (cache.info, cache.prune, cache.push, cache.clear):
    _cache.command()(with_exit_status(_subcommand))
app.add_typer(_cache, name="cache", rich_help_panel="Look up")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"qpipe {version('qpipe')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Build a PyTorch model into a verified, quantized ExecuTorch program."""


def main() -> None:
    try:
        platforms.require_supported()
    except ToolError as error:  # in plain text, since what shows errors may not load here
        print(f"error: {error.message}\nhelp: {error.hint}", file=sys.stderr)
        sys.exit(error.exit_status)
    # Start-up makes many objects and little garbage, and at the end there is no point in looking for any.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    app(prog_name="qpipe")
