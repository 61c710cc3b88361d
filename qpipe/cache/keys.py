"""Cache keys. They hold contents and versions, never a place, a time or a file's metadata."""

import functools
import hashlib
import json
import os
import platform
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from qpipe.cache.files import visible_files, visible_folders
from qpipe.errors import UsageError
from qpipe.jobs import Artifact
from qpipe.spec.fields import Reference

PACKAGE = Path(__file__).parent.parent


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


def installed() -> list[str]:
    """`name-version` of every installed package, without the cost of reading their metadata."""
    return sorted({info.stem for folder in sys.path for info in Path(folder).glob("*.dist-info")})


@functools.cache
def source_digest() -> str:
    """qpipe's own code, since a checkout changes without a new version number."""
    files = [path for path in visible_files(PACKAGE) if path.suffix in (".py", ".cpp")]
    return digest([(path.relative_to(PACKAGE).as_posix(), file_digest(path)) for path in files])


@functools.cache
def toolchain() -> str:
    """Any installed package may be one that the model imports, so all of them count."""
    return digest([source_digest(), installed(), platform.python_version(), sys.platform, platform.machine()])


@dataclass(frozen=True)
class Observation:
    """Something that the user's code looked at while a job ran."""

    kind: str
    """`file`, `listing` or `variable`."""
    folder: int
    """Which of the job's code folders `name` starts from."""
    name: str
    digest: str | None

    def holds(self, folders: list[Path]) -> bool:
        return self.digest == observe(self.kind, folders[self.folder], self.name)


def observe(kind: str, folder: Path, name: str) -> str | None:
    """None stands for absence, which is an observation too."""
    if kind == "variable":
        return digest(os.environ[name]) if name in os.environ else None
    path = folder / name
    try:
        if kind == "listing":
            return digest(sorted(child.name for child in path.iterdir() if child.name != "__pycache__"))
        return file_digest(path) if path.is_file() else "folder" if path.is_dir() else None
    except OSError:
        return None
