"""Reduces a traceback through the toolchain to its root cause and a line of the model."""

import linecache
import traceback
from contextlib import suppress
from pathlib import Path

from torch.fx import Node

from qpipe.errors import Interruption, Killed, Location, QpipeError, StageError, ToolError
from qpipe.worker.ir import origins
from qpipe.worker.process import local


def chain(error: BaseException | None) -> list[BaseException]:
    """Lists the exceptions from the outermost to the root cause."""
    errors: list[BaseException] = []
    while error is not None and error not in errors:
        errors.append(error)
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return errors


def summary(error: BaseException) -> str:
    root = chain(error)[-1]
    lines = [line.strip() for line in str(root).splitlines() if line.strip()]
    text = " ".join(lines[:2] if lines and lines[0].endswith(":") else lines[:1])
    return f"{type(root).__name__}: {text[:400]}".removesuffix(": ")


def explain(error: BaseException) -> QpipeError:
    if isinstance(error, Killed):
        return Interruption(f"{error} was killed", hint="it may have run out of memory; run the command again")
    errors = chain(error)
    if ours := next((error for error in errors if isinstance(error, QpipeError)), None):
        return ours
    with suppress(OSError):  # the disk may be what failed
        traceback.print_exception(error)
    location, hint = _user_line(errors), "build.log has the toolchain's output; so does -v"
    if isinstance(errors[-1], ModuleNotFoundError) and not location:
        return ToolError(str(errors[-1]), hint="`qpipe doctor` lists what is installed")
    if "data-dependent" in str(error):
        hint = "torch.export cannot follow Python control flow on tensor values; use torch.where or torch.cond"
    message = summary(error)
    if not location and (node := _node(errors)) and (origin := origins.of(node)):
        message += f" (at {origin.op}" + (f' in module "{origin.module}")' if origin.module else ")")
        return StageError(message, hint=hint, call=origin.node)
    return StageError(message, hint=hint, location=location)


def _user_line(errors: list[BaseException]) -> Location | None:
    for error in reversed(errors):
        places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
        if isinstance(error, SyntaxError) and error.filename:
            places.append((error.filename, error.lineno))
        for file, line in reversed(places):
            if local.is_local(file) and Path(file).is_file():
                return location(file, line)
    return None


def location(file: str, line: int | None) -> Location:
    return Location(local.shown(file), line, snippet=linecache.getline(file, line or 0).rstrip())


def _node(errors: list[BaseException]) -> Node | None:
    """Finds the node that the innermost pass or interpreter was working on."""
    for error in reversed(errors):
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            for node in map(frame.f_locals.get, ("node", "n")):
                if isinstance(node, Node) and node.op == "call_function" and origins.of(node):
                    return node
    return None
