"""Cache keys. They hold contents and versions, never a place, a time or a file's metadata."""

import functools
import hashlib
import json
import os
import platform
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
_FORMAT = 2
"""Of the entries. One whose observations lack a kind that has since been added must not be found."""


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

    return {name: text(value) for name, value in leaves(job)} | {"surroundings": surroundings()}


def code_folders(job: BaseModel) -> list[Path]:
    """The folders that the job's traced reads are relative to."""
    return [value.folder for _, value in leaves(job) if isinstance(value, Reference)]


def search_path() -> list[Path]:
    """What PYTHONPATH adds for the worker."""
    return [Path(entry).absolute() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]


@functools.cache
def surroundings() -> str:
    """What every step depends on. The code that it runs is noted as it does so, in its observations."""
    sources = [content_digest(path) for path in plugins.sources()]
    return digest([_FORMAT, sources, platform.python_version(), sys.platform, platform.machine()])
