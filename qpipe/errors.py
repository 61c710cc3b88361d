"""The ways in which a command ends early, each with its exit status."""

import difflib
import signal
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

Key = tuple[str | int, ...]
"""A place in a spec, such as `("quantizer", "overrides", 0)`."""


@dataclass(frozen=True)
class Location:
    """A place in a text file. Lines and columns count from one."""

    file: str
    line: int | None = None
    column: int | None = None
    snippet: str | None = None

    def __str__(self) -> str:
        return ":".join(str(part) for part in (self.file, self.line, self.column) if part is not None)


class QpipeError(Exception):
    """A failure with a message for the user. Code that has no `location` may name the spec's `key`, or a `call`."""

    exit_status: ClassVar[int]
    stage: str | None = None
    log: str = ""
    """What the toolchain printed on the way to the failure."""
    folder: Path | None = None
    """What the failed step had written, for as long as the command runs."""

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
        """Of the exported graph, as `Origin.node` has it."""

    def __str__(self) -> str:
        return f"{self.location}: {self.message}" if self.location else self.message


class UsageError(QpipeError):
    """A bad spec, input file or argument."""

    exit_status = 2


class ToolError(QpipeError):
    """A tool is missing, or the lock file does not match."""

    exit_status = 3


class StageError(QpipeError):
    """The model or the toolchain failed during a stage."""

    exit_status = 4


KILLS = tuple(x for x in signal.Signals if x.name in ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGXCPU"))
"""The signals that come from outside a process, unlike those of a crash. By name, since Windows lacks some."""


class Killed(BaseException):
    """A job's own process was ended from outside. No handler may take that for a result, so it is no `Exception`."""


class Invalid(ValueError):
    """What a validator raises to add a hint, or to blame a key below the one being validated."""

    def __init__(self, message: str, hint: str | None = None, key: Key = ()) -> None:
        super().__init__(message)
        self.hint, self.key = hint, key


def suggest(word: object, choices: Iterable[object]) -> str:
    """A hint that offers the nearest choice, or else lists them."""
    names = {str(choice).lower(): str(choice) for choice in choices}
    if nearest := difflib.get_close_matches(str(word).lower(), names, n=1):
        return f'did you mean "{names[nearest[0]]}"?'
    return f"choose from: {listing(names.values(), 30)}" if names else "there is nothing to choose from"


def listing(items: Iterable[object], limit: int = 8) -> str:
    """The first few items, and how many more there are."""
    names = [str(item) for item in items]
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")
