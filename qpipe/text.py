"""Paths and files as people read and save them."""

import codecs
import os
import re
from pathlib import Path

from qpipe.errors import Location, UsageError

_BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def display(path: Path) -> str:
    """A path as the user would type it."""
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)


def printable(text: str) -> str:
    """Of the same length, with nothing that a terminal would take for a command or a change of direction."""
    return _CONTROLS.sub("\N{REPLACEMENT CHARACTER}", text)


def without_credentials(url: str) -> str:
    """A password may hold any character, so all goes that could be part of one, or of a signed query."""
    scheme, mark, rest = url.partition("://")
    if not mark:
        return url
    head, at, tail = rest.rpartition("@")
    return f"{scheme}://" + ("..." if at and "?" in head else re.split(r"[?#]", tail)[0])


def decode(raw: bytes, name: str) -> str:
    """Text from UTF-8, -16 or -32, with any kind of line ending made `\\n`."""
    encoding = next((name for name, marks in _BYTE_ORDER_MARKS.items() if raw.startswith(marks)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in raw[:2]:
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    try:
        return re.sub(r"\r\n?", "\n", raw.decode(encoding))
    except UnicodeDecodeError as error:
        where = Location(name, raw.count(b"\n", 0, error.start) + 1)
        raise UsageError("the file is not UTF-8 or UTF-16 text", hint="save it as UTF-8", location=where) from None
