"""Cache keys. They hold contents and versions, never a place, a time or a file's metadata."""

import functools
import hashlib
import json
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel

from qpipe import plugins
from qpipe.cache.files import visible_files, visible_folders
from qpipe.errors import UsageError
from qpipe.jobs import Artifact
from qpipe.spec.fields import Reference

PACKAGE = Path(__file__).parent.parent
_OF_THIS_MACHINE = re.compile(rb"\n(?:\.\./|[^\n/]*\.dist-info/)[^\n]*|\n[^\n]*\.pyc,[^\n]*")
"""In a RECORD: scripts, which name their interpreter, the installer's own notes, and bytecode."""


def digest(value: object) -> str:
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return hashlib.sha256(data).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def content_digest(path: Path) -> str:
    try:
        if path.is_dir():
            return digest([(file.relative_to(path).as_posix(), file_digest(file)) for file in visible_files(path)])
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is neither a file nor a folder", hint="save what it gives to a file")
        return file_digest(path)
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from None


def leaves(value: object, name: str = "") -> Iterator[tuple[str, object]]:
    """The settings, files and artifacts inside a job, by dotted name."""
    children: list[tuple[object, object]]
    if isinstance(value, Reference):
        yield name, value
        return
    if isinstance(value, BaseModel):
        children = list(value)
    elif isinstance(value, list | tuple) and value:
        children = list(enumerate(value))
    elif isinstance(value, dict) and any(isinstance(child, BaseModel) for child in value.values()):
        children = [(json.dumps(key), child) for key, child in value.items()]
    else:
        yield name, value
        return
    for part, child in children:
        yield from leaves(child, f"{name}.{part}".lstrip("."))


def describe(job: BaseModel) -> dict[str, str]:
    """Each input of a job, as text that changes exactly when the input does."""

    def text(value: object) -> str:
        match value:
            case Artifact():
                return value.identity
            case Path() if value.is_dir():  # an empty folder may be a class
                files = content_digest(value)
                return f"{files} {digest([x.relative_to(value).as_posix() for x in visible_folders(value)])}"
            case Path():
                return f"{value.suffix.lower()} {content_digest(value)}"
            case Reference():
                return f"{value} {content_digest(value.file)}" if value.file else str(value)
        return json.dumps(value)  # in the order given, which keyword arguments can observe

    return {name: text(value) for name, value in leaves(job)} | {"toolchain": toolchain()}


def code_folders(job: BaseModel) -> list[Path]:
    """The folders that the job's traced reads are relative to."""
    return [value.folder for _, value in leaves(job) if isinstance(value, Reference)]


@functools.cache
def source_digest() -> str:
    """qpipe's own code, since a checkout changes without a new version number."""
    files = [path for path in visible_files(PACKAGE) if path.suffix in (".py", ".cpp")]
    return digest([(path.relative_to(PACKAGE).as_posix(), file_digest(path)) for path in files])


def search_path() -> list[Path]:
    """What PYTHONPATH adds for the worker."""
    return [Path(entry).absolute() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]


def installed() -> list[tuple[str, str]]:
    """Each package, by its installer's digests of its files. A version may be built and installed twice."""
    infos = (info for folder in {*map(Path, sys.path), *search_path()} for info in folder.glob("*.dist-info"))
    return sorted({(info.stem, _record_digest(info / "RECORD")) for info in infos})


def _record_digest(record: Path) -> str:
    try:
        return digest(_OF_THIS_MACHINE.sub(b"", record.read_bytes()))
    except OSError:  # as from some system packages
        return ""


@functools.cache
def toolchain() -> str:
    """Any installed package may be one that the model imports, so all of them count. A session looks anew."""
    sources = [content_digest(path) for path in plugins.sources()]
    return digest([source_digest(), installed(), sources, platform.python_version(), sys.platform, platform.machine()])
