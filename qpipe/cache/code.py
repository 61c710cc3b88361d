"""The code that a step may run: qpipe's own files, and the installed packages. Each is read once in a command."""

import functools
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from qpipe.cache.files import visible_files
from qpipe.cache.keys import PACKAGE, digest, search_path

EVERY_PACKAGE = "*"
_OF_THIS_MACHINE = re.compile(rb"\n(?:\.\./|[^\n/]*\.dist-info/)[^\n]*|\n[^\n]*\.pyc,[^\n]*")
"""In a RECORD: scripts, which name their interpreter, the installer's own notes, and bytecode."""
_TOP_LEVEL = re.compile(rb"\n([^/.,\n]+)[^\n]*(?:\n\1/[^\n]*)*+")
"""It takes in the lines after it that are of the same folder."""


@dataclass(frozen=True)
class Package:
    name: str
    digest: str
    """Of its version and its installer's digests of its files. A version may be built and installed twice."""


@functools.cache
def sources() -> dict[str, str]:
    """By path within qpipe, since a checkout changes without a new version number."""
    files = (path for path in visible_files(PACKAGE) if path.suffix in (".py", ".cpp"))
    return {"/".join(path.parts[len(PACKAGE.parts) :]): digest(path.read_bytes()) for path in files}


def source_of(file: str | Path) -> str:
    """The digest of one of those files."""
    return sources()[Path(file).relative_to(PACKAGE).as_posix()]


def providers(name: str) -> list[Package]:
    """The packages that can be imported under a top-level name, or are called so."""
    return _installed().get(normalized(name), [])


def package_digest(name: str) -> str | None:
    return digest([package.digest for package in found]) if (found := providers(name)) else None


def normalized(name: str) -> str:
    return name.lower().replace("-", "_").replace(".", "_")


def everything() -> str:
    """Changes when any of the code does."""
    return digest([sources(), package_digest(EVERY_PACKAGE)])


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
        record = b"\n" + _read(info / "RECORD")
        package = Package(name, digest([info.stem, digest(_OF_THIS_MACHINE.sub(b"", record))]))
        for provided in {EVERY_PACKAGE, *map(normalized, (name, *_top_levels(info, record)))}:
            found.setdefault(provided, []).append(package)
    return found


def _top_levels(info: Path, record: bytes) -> set[str]:
    names = {
        name.decode(errors="replace")
        for name in (*set(_TOP_LEVEL.findall(record)), *_read(info / "top_level.txt").split())
    }
    # An editable install only says where its modules are.
    for pointer in re.findall(rb"\n([^/,\n]+\.pth),", record) if b".pth," in record else ():
        for line in _read(info.with_name(pointer.decode())).decode(errors="replace").splitlines():
            with suppress(OSError, ValueError):
                names |= {child.stem for child in (info.parent / line).iterdir()} if line.strip() else set()
    # torch loads such a plugin unasked.
    return names | {"torch"} if b"[torch.backends]" in _read(info / "entry_points.txt") else names


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError:  # as from some system packages
        return b""
