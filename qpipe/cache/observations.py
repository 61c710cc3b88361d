"""The code that a job ran, and what the user's code looked at. An entry serves only while all of that is as it was."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from qpipe.cache import code
from qpipe.cache.keys import digest, file_digest, search_path
from qpipe.errors import listing
from qpipe.jobs import FIXED_VARIABLES, READS, REMOTE_VARIABLE

Kind = Literal["file", "listing", "time", "link", "module", "variable", "variables", "source", "package", "unseen"]
"""The first four are of a path. `unseen` is something whose reads no tracer sees, and it never holds."""
PATHS = ("file", "listing", "time", "link")
CODE = ("source", "package")


class Observation(NamedTuple):
    kind: Kind
    folder: int | None
    """Which of the job's code folders `name` starts from, if it is a relative path."""
    name: str
    digest: str | None
    given: str | None = None
    """The absolute path that the code gave. It may follow a copied project, or stay behind, so both are checked."""

    def paths(self, folders: list[Path]) -> list[Path]:
        if self.kind not in PATHS:
            return []
        own = Path(self.name) if self.folder is None else folders[self.folder] / self.name
        return [own, Path(self.given)] if self.given and Path(self.given) != own else [own]

    def holds(self, folders: list[Path]) -> bool:
        if self.kind not in PATHS:
            return self.kind != "unseen" and self.digest == observe(self.kind, self.name)
        own, *given = (observe(self.kind, str(path)) for path in self.paths(folders))
        return own == self.digest and all(other in (own, None) for other in given)

    def change(self) -> str:
        """Why a step runs again."""
        if self.kind == "unseen":
            return f"your code {self.name}, whose reads cannot be seen"
        if self.kind == "source":
            return f"qpipe's {self.name} changed"
        if self.kind == "package" and self.name == code.EVERY_PACKAGE:
            return "your code lists the installed packages, and one changed"
        if self.kind == "package":
            if not (names := listing(package.name for package in code.providers(self.name))):
                return f"the package {self.name} was removed"
            return f"the package {names} {'changed' if self.digest else 'was installed'}"
        return f"{self.name} changed"


def observe(kind: Kind, name: str) -> str | None:
    """None stands for absence, which is an observation too."""
    if kind in CODE:
        return code.sources().get(name) if kind == "source" else code.package_digest(name)
    path = Path(name)
    try:
        match kind:
            case "variable":
                return digest(os.environ[name]) if name in os.environ else None
            case "variables":
                return digest(sorted(os.environ.keys() - {*FIXED_VARIABLES, REMOTE_VARIABLE}))
            case "module":
                places = (str(x) for x in search_path() if any(x.glob(f"{name}.*")) or (x / name).is_dir())
                return next(map(digest, places), None)
            case "listing":
                return digest(sorted(child.name for child in path.iterdir() if child.name != "__pycache__"))
            case "time":
                return f"{path.stat().st_mtime_ns} {path.stat().st_ctime_ns}"
            case "link":
                return digest(str(path.readlink()))
        return file_digest(path) if path.is_file() else "folder" if path.is_dir() else None
    except (OSError, ValueError):
        return None


def save(seen: Iterable[Observation], folder: Path) -> None:
    if fields := list(seen):
        (folder / READS).write_text(json.dumps(fields))


def load(folder: Path) -> list[Observation]:
    path = folder / READS
    return parse(path.read_bytes()) if path.exists() else []


def parse(saved: str | bytes) -> list[Observation]:
    return [Observation(*fields) for fields in json.loads(saved)]


def hold(seen: Iterable[Observation], folders: list[Path]) -> bool:
    """Not if they are damaged. The code is quick to check, so it comes first."""
    try:
        return all(x.holds(folders) for x in sorted(seen, key=lambda x: x.kind not in CODE))
    except (LookupError, TypeError, AttributeError):
        return False
