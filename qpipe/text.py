"""Decodes text as people save it, and makes paths and text fit to show."""

import io
import json
import os
import re
from pathlib import Path

from qpipe.errors import Location, UsageError

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def display(path: Path) -> str:
    """Writes a path as the user would type it."""
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)


def printable(text: str) -> str:
    """Replaces each character that a terminal would take for a command or a change of direction."""
    return _CONTROLS.sub("\N{REPLACEMENT CHARACTER}", text)


def without_credentials(url: str) -> str:
    """Removes all of a URL that could be part of a signed query or of a password, which may hold any character."""
    scheme, mark, rest = url.partition("://")
    if not mark:
        return url
    head, at, tail = rest.rpartition("@")
    return f"{scheme}://" + ("..." if at and "?" in head else re.split(r"[?#]", tail)[0])


def decode(raw: bytes, name: str) -> str:
    """Decodes UTF-8, -16 or -32, with or without a byte order mark, and turns each line ending into `\\n`."""
    try:
        return io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read()
    except UnicodeDecodeError as error:
        where = Location(name, error.object.count(b"\n", 0, error.start) + 1)
        raise UsageError("the file is not UTF-8 or UTF-16 text", hint="save it as UTF-8", location=where) from None


def with_folder(file: Path) -> str:
    """Names a sample by its folder too, since each class folder may have a file of that name."""
    return f"{file.parent.name}/{file.name}"
