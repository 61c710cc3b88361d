"""Digests the code that a step may run, which is qpipe's files and the installed packages, once in a command."""

import functools
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from qpipe.cache.files import visible_files
from qpipe.cache.keys import PACKAGE, digest, search_path

_CODE = (".py", ".cpp", ".c", ".h", ".ld", ".jinja")
_EVERY_PACKAGE = "*"
_RUN = re.compile(rb"(\n([^/,\n]*)[^\n]*(?:\n\2/[^\n]*)*+)")
"""This matches the consecutive lines of a RECORD under one top-level file or folder, and that name."""


@dataclass(frozen=True)
class Package:
    name: str
    digest: str
    """The digest covers the version and the files' digests, since one version may be built twice."""


@functools.cache
def sources() -> dict[str, str]:
    """Digests each of qpipe's own files, since a checkout changes without a new version number."""
    files = (path for path in visible_files(PACKAGE) if path.suffix in _CODE)
    return {"/".join(path.parts[len(PACKAGE.parts) :]): digest(path.read_bytes()) for path in files}


def source_of(file: str | Path) -> str:
    return sources()[Path(file).relative_to(PACKAGE).as_posix()]


def providers(name: str) -> list[Package]:
    """Lists the packages that have a name, or that can be imported under it."""
    return _installed().get(normalized(name), [])


def package_digest(name: str) -> str | None:
    return digest([package.digest for package in found]) if (found := providers(name)) else None


def normalized(name: str) -> str:
    return name.lower().replace("-", "_").replace(".", "_")


def everything() -> str:
    """Digests qpipe's files and all installed packages together."""
    return digest([sources(), package_digest(_EVERY_PACKAGE)])


def look_again() -> None:
    sources.cache_clear()
    _installed.cache_clear()


@functools.cache
def _installed() -> dict[str, list[Package]]:
    infos = {info for folder in {*map(Path, sys.path), *search_path()} for info in folder.glob("*.dist-info")}
    found: dict[str, list[Package]] = {}
    for info in sorted(infos, key=lambda info: (info.name, info)):
        if (name := info.name.partition("-")[0]) == PACKAGE.name:
            continue
        record, entries = _record(info)
        package = Package(name, digest([info.stem, digest(record)]))
        for provided in {_EVERY_PACKAGE, *map(normalized, (name, *_top_levels(info, entries)))}:
            found.setdefault(provided, []).append(package)
    return found


def _record(info: Path) -> tuple[bytes, set[str]]:
    """Returns the lines of a RECORD that are the same on every machine, and the top-level names in them."""
    record = _read(info / "RECORD")
    if b".pyc," in record:
        record = b"\n".join(line for line in record.split(b"\n") if b".pyc," not in line)
    # Scripts name their interpreter, and the installer leaves notes of its own.
    runs = [(x, top) for x, top in _RUN.findall(b"\n" + record) if top != b".." and not top.endswith(b".dist-info")]
    return b"".join(lines for lines, _ in runs), {top.decode(errors="replace") for _, top in runs}


def _top_levels(info: Path, entries: set[str]) -> set[str]:
    names = {entry.partition(".")[0] for entry in entries} - {""}
    names.update(_read(info / "top_level.txt").decode(errors="replace").split())
    # An editable install only says where its modules are.
    for pointer in (entry for entry in entries if entry.endswith(".pth")):
        for line in _read(info.with_name(pointer)).decode(errors="replace").splitlines():
            with suppress(OSError, ValueError):
                names |= {child.stem for child in (info.parent / line).iterdir()} if line.strip() else set()
    # torch loads such a plugin unasked.
    return names | {"torch"} if b"[torch.backends]" in _read(info / "entry_points.txt") else names


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError:  # some system packages lack these files
        return b""
