"""Defines the errors that end a command early, each with its exit status."""

import difflib
import signal
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

Key = tuple[str | int, ...]
"""A key is a place in a spec, such as `("quantizer", "overrides", 0)`."""


@dataclass(frozen=True)
class Location:
    """Points into a text file. Lines and columns count from one."""

    file: str
    line: int | None = None
    column: int | None = None
    snippet: str | None = None

    def __str__(self) -> str:
        return ":".join(str(part) for part in (self.file, self.line, self.column) if part is not None)


class QpipeError(Exception):
    """Carries a message for the user. Code that has no `location` may name the spec's `key`, or a `call`."""

    exit_status: ClassVar[int]
    stage: str | None = None
    log: str = ""
    """The toolchain printed this on the way to the failure."""
    folder: Path | None = None
    """This folder holds what the failed step had written, until the command ends."""

    def __init__(
        self,
        message: str,
        *,
        hint: str | None = None,
        location: Location | None = None,
        key: Key | None = None,
        call: str | None = None,
    ) -> None:
        super().__init__(message)
        self.message, self.hint, self.location, self.key = message, hint, location, key
        self.call = call
        """The call is named as in the exported graph, and in `Origin.node`."""

    def __str__(self) -> str:
        return f"{self.location}: {self.message}" if self.location else self.message


class UsageError(QpipeError):
    """Reports a bad spec, input file or argument."""

    exit_status = 2


class ToolError(QpipeError):
    """Reports a missing tool, or a lock file that does not match."""

    exit_status = 3


class StageError(QpipeError):
    """Reports that the model or the toolchain failed during a stage."""

    exit_status = 4


KILLS = tuple(x for x in signal.Signals if x.name in ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGXCPU"))
"""These signals come from outside a process, unlike those of a crash. They go by name, since Windows lacks some."""


class Interruption(StageError):
    """Reports that a kill, a full disk or a time limit stopped a step, which says nothing about the step's input."""


class Killed(BaseException):
    """A job's own process was ended from outside. No handler may take that for a result, so it is no `Exception`."""


class Invalid(ValueError):
    """Lets a validator add a hint, or blame a key below the one that it validates."""

    def __init__(self, message: str, hint: str | None = None, key: Key = ()) -> None:
        super().__init__(message)
        self.hint, self.key = hint, key


def suggest(word: object, choices: Iterable[object]) -> str:
    """Words a hint that offers the nearest choice, or else lists the choices."""
    names = {str(choice).lower(): str(choice) for choice in choices}
    if nearest := difflib.get_close_matches(str(word).lower(), names, n=1):
        return f'did you mean "{names[nearest[0]]}"?'
    return f"choose from: {listing(names.values(), 30)}" if names else "there is nothing to choose from"


def listing(items: Iterable[object], limit: int = 8) -> str:
    """Lists the first few items, and says how many more there are."""
    names = [str(item) for item in items]
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")
