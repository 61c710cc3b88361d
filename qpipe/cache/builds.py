"""Records which entries each spec's builds used, so that a push sends one project's entries and no other's."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from qpipe.cache.keys import digest, file_digest
from qpipe.cache.store import Store, last_used

_PROJECT_MARKS = ".git", "pyproject.toml"


class _Record(BaseModel):
    model_config = ConfigDict(defer_build=True)

    spec: Path
    text: str
    """This is the digest of the spec's file."""
    started_in: Path
    entries: list[Path]
    """The paths are relative to the store's home."""


def record(store: Store, spec: Path, settings: Sequence[str], entries: Iterable[Path]) -> None:
    """Replaces the record of the last build with the same settings."""
    if own := sorted(entry.relative_to(store.home) for entry in entries if entry.is_relative_to(store.home)):
        with suppress(OSError, ValueError):
            used = _Record(spec=_real(spec), text=file_digest(spec), started_in=Path.cwd(), entries=own)
            (folder := _folder(store, spec)).mkdir(parents=True, exist_ok=True)
            (folder / digest(list(settings))).write_text(used.model_dump_json(), "utf-8")


def entries_of(store: Store, spec: Path) -> list[Path]:
    """Lists the entries of the spec's last build with each `--set`, the latest build last."""
    return [store.home / entry for used in _records(_folder(store, spec)) for entry in used.entries]


def specs_of_project(store: Store, here: Path) -> list[Path]:
    """Lists the built specs in a folder, and those below it that are not another project's."""

    def belongs(used: _Record) -> bool:
        if not (used.spec.is_relative_to(here) and used.spec.is_file() and _root(used.spec.parent) == root):
            return False
        # Outside any repository, the folders below may be unrelated.
        return bool(root) or here in (used.spec.parent, used.started_in)

    root = _root(here)
    return sorted({x.spec for folder in store.home.glob("builds/*") for x in _records(folder) if belongs(x)})


def _records(folder: Path) -> list[_Record]:
    """Reads the records since the spec's last edit. Before that, another project may have been in its place."""
    found = []
    for file in sorted(folder.glob("*"), key=last_used):
        with suppress(OSError, ValueError):
            found.append(_Record.model_validate_json(file.read_bytes()))
    return [used for used in found if used.text == found[-1].text]


def _root(folder: Path) -> Path | None:
    """Finds the repository or Python project around a folder. A home folder may be a repository, but is no project."""
    marked = (x for x in (folder, *folder.parents) if any((x / mark).exists() for mark in _PROJECT_MARKS))
    return next((x for x in marked if x != Path.home()), None)


def _folder(store: Store, spec: Path) -> Path:
    return store.home / "builds" / digest(str(_real(spec)))


def _real(spec: Path) -> Path:
    """Resolves only the folder, since the file may be a link to a spec that projects share."""
    return spec.parent.resolve() / spec.name
