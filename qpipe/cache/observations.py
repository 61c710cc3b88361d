"""Records the code that a job imported. A cache entry is valid only while all of that code is unchanged."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from qpipe.cache import code
from qpipe.cache.keys import file_digest
from qpipe.errors import listing
from qpipe.jobs import READS


class Observation(NamedTuple):
    kind: Literal["source", "package", "module"]
    """A source is one of qpipe's files, a package is installed, and a module is any other Python file."""
    name: str
    digest: str | None
    """The digest is None for a package that was looked for and is not installed."""
    folder: int | None = None
    """A module's relative path starts from the job's code folder with this index."""

    def file(self, folders: list[Path]) -> Path:
        """Returns a module's file."""
        return Path(self.name if self.folder is None else os.path.normpath(folders[self.folder] / self.name))

    def holds(self, folders: list[Path]) -> bool:
        if self.kind != "module":
            return self == (of_source if self.kind == "source" else of_package)(self.name)
        try:
            return self.digest == file_digest(self.file(folders))
        except OSError:
            return False

    def change(self) -> str:
        """Says what changed, as the reason why a step runs again."""
        if self.kind == "source":
            return f"qpipe's {self.name} changed"
        if self.kind == "module":
            return f"{self.name} changed"
        if not (names := listing(package.name for package in code.providers(self.name))):
            return f"the package {self.name} was removed"
        return f"the package {names} {'changed' if self.digest else 'was installed'}"


def of_source(name: str) -> Observation:
    return Observation("source", name, code.sources().get(name))


def of_package(name: str) -> Observation:
    return Observation("package", name, code.package_digest(name))


def save(seen: Iterable[Observation], folder: Path) -> None:
    if fields := list(seen):
        (folder / READS).write_text(json.dumps(fields))


def load(folder: Path) -> list[Observation]:
    path = folder / READS
    return parse(path.read_bytes()) if path.exists() else []


def parse(saved: str | bytes) -> list[Observation]:
    return [Observation(*fields) for fields in json.loads(saved)]


def are_current(seen: Iterable[Observation], folders: list[Path]) -> bool:
    """Tells whether all the code is unchanged. A damaged observation counts as a change."""
    try:
        return all(x.holds(folders) for x in seen)
    except (LookupError, TypeError, AttributeError, ValueError):
        return False
