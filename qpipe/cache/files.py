"""Lists a folder's contents, without the files that editors, file managers and Python leave there."""

import os
from collections.abc import Iterator
from pathlib import Path


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX", "__pycache__")) and name.lower() not in ("thumbs.db", "desktop.ini")


def _below(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[tuple[Path, bool]]:
    """Yields each path, and whether it is a folder. Links are followed, unless they lead back up."""
    above = (*above, folder)
    with os.scandir(folder) as listing:
        entries = [entry for entry in listing if _is_visible(entry.name)]
    for entry in entries:
        path = folder / entry.name
        if not entry.is_dir():
            # Opening a pipe would never end. A broken link stays, so that reading it names it.
            if entry.is_file() or not path.exists():
                yield path, False
        elif not (entry.is_symlink() and any(parent.resolve().is_relative_to(path.resolve()) for parent in above)):
            yield path, True
            yield from _below(path, above)


def visible_files(folder: Path) -> list[Path]:
    return sorted(path for path, is_folder in _below(folder) if not is_folder)


def visible_folders(folder: Path) -> list[Path]:
    return sorted(path for path, is_folder in _below(folder) if is_folder)
