"""Provides what the commands share: options, printing, and turning errors into exit statuses."""

import functools
import json
import sys
import traceback
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from qpipe.cli import _actions as actions
from qpipe.errors import QpipeError, StageError
from qpipe.host import disk
from qpipe.text import printable

if TYPE_CHECKING:
    from qpipe.pipeline.session import Progress

INTERRUPTED = 130

SpecArgument = Annotated[Path, typer.Argument(metavar="SPEC", help="A spec file.", show_default=False)]
SpecArguments = Annotated[list[Path], typer.Argument(metavar="SPEC...", help="Spec files.", show_default=False)]
PteArgument = Annotated[Path, typer.Argument(metavar="FILE.pte", help="An ExecuTorch program.", show_default=False)]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document, and nothing else, on stdout.")]
Set = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Set a dotted key; may be repeated.")]
Out = Annotated[Path | None, typer.Option("--out", "-o", metavar="DIR", help="By default build/NAME.")]
Method = Annotated[str | None, typer.Option("--method", metavar="NAME", help="A method other than forward.")]
Strict = Annotated[bool, typer.Option("--strict", help="Make warnings errors.")]
NoCache = Annotated[bool, typer.Option("--no-cache", help="Neither read nor write the cache.")]
Jobs = Annotated[
    int | None,
    typer.Option("--jobs", "-j", min=1, metavar="N", help="Processes at work at once. By default one for each core."),
]
Verbose = Annotated[
    bool, typer.Option("--verbose", "-v", help="Show the toolchain's own output, and why a pass declined a node.")
]


def _harmless(text: str) -> str:
    return actions.defused(printable(text))


def show(text: Any, *, stderr: bool = False) -> None:
    from rich.console import Console
    from rich.text import Text

    if isinstance(text, Text):
        text.plain = _harmless(text.plain)
    elif isinstance(text, str):
        text = _harmless(text)
    Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True).print(text)


def show_json(document: Any) -> None:
    print(json.dumps(document, indent=2, default=lambda model: json.loads(model.model_dump_json())))


def progress(verbose: bool = False, steps: bool = True) -> "Progress":
    from qpipe.pipeline.session import Progress

    class OnStderr(Progress):
        def step(self, name: str, stage: str) -> None:
            if steps and name != "estimate":  # the search says what became of each
                self.say(f"{stage}..." if name == stage else f"{stage}: {name}...")

        def say(self, text: str) -> None:
            sys.stderr.write(f"{_harmless(text)}\n")

        def log(self, text: str) -> None:
            sys.stderr.write(_harmless(text) if verbose else "")

    return OnStderr()


def report_error(error: QpipeError) -> dict[str, Any]:
    """Shows an error, and returns it as a JSON document."""
    from qpipe.report.views import terminal

    show(terminal.error(error), stderr=True)
    actions.tell_error(error)
    details = {"message": error.message, "hint": error.hint, "stage": error.stage, "exit_status": error.exit_status}
    return {"format": 1, "status": "error", "error": details | {"location": error.location and asdict(error.location)}}


def with_exit_status(command: Callable[..., None]) -> Callable[..., None]:
    """Wraps a command, so that any failure ends it with a message and the status for that kind of failure."""

    @functools.wraps(command)
    def wrapped(*, as_json: bool, **arguments: Any) -> None:
        try:
            command(as_json=as_json, **arguments)
        except (typer.Exit, BrokenPipeError):
            raise
        except KeyboardInterrupt:
            show("interrupted", stderr=True)
            if as_json:
                show_json({"format": 1, "status": "interrupted"})
            raise typer.Exit(INTERRUPTED) from None
        except Exception as failure:
            if isinstance(failure, QpipeError):
                error = failure
            elif isinstance(failure, OSError):
                error = disk.explain(failure) or StageError(str(failure))
            else:  # never status 1, which would say that a check failed
                traceback.print_exc()
                error = StageError(f"internal error: {failure!r}", hint="this is a bug in qpipe")
            document = report_error(error)
            if as_json:
                show_json(document)
            raise typer.Exit(error.exit_status) from None
        finally:
            actions.send_annotations()

    return wrapped


def target_names() -> list[str]:
    """Lists the targets for shell completion."""
    from qpipe.targets import targets

    return list(targets())
