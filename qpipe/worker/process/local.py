"""Tells the user's own source files from those of installed packages, and tracks which a job imports."""

import os
import re
import site
import sys
import sysconfig
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import TypeVar

from qpipe.cache.keys import PACKAGE, digest, file_digest
from qpipe.cache.observations import Observation

_INSTALLED = tuple(
    f"{folder}{os.sep}"
    for folder in (
        *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")),
        *(entry for entry in sys.path if Path(entry).name in ("site-packages", "dist-packages")),
        *(site.getusersitepackages(), PACKAGE),
    )
)

Line = TypeVar("Line")

folders: list[Path] = []
"""The server sets these to the folders of the user's code that the job names."""
running: list[Path] = []
"""This stack has the folder of each piece of that code that is running."""
_imported: set[Observation] = set()


def is_local(file: str) -> bool:
    return file.startswith(os.sep) and not file.startswith(_INSTALLED)


def innermost(frames: Sequence[tuple[str, Line]]) -> tuple[str, Line] | None:
    """Picks the innermost frame in the user's code, or failing that in a library of models."""
    own = [frame for frame in frames if is_local(frame[0])]
    library = [
        frame
        for frame in frames
        if not re.search(r"-packages/torch(ao)?/|^<|/qpipe/worker/|/lib/python[\d.]+/(?!site-|dist-)", frame[0])
    ]
    return next(reversed(own or library), None)


def shown(file: str) -> str:
    """Names a source file without the parts that depend on where the project or the environment is."""
    if is_local(file) and folders:
        return os.path.relpath(file, folders[0])
    return file.rpartition(f"-packages{os.sep}")[2]


def note_loaded() -> None:
    """Notes the local modules that the server has loaded, since its toolchain may be a checkout."""
    files = {getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())}
    own = (file for file in files if isinstance(file, str) and is_local(file) and Path(file).is_file())
    _imported.update(Observation("module", file, file_digest(Path(file))) for file in own)


def import_from_source() -> None:
    """Has Python ignore the bytecode of local modules, which it trusts if the source has kept its size and time."""
    get_code = SourceFileLoader.get_code

    def fresh_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        if not is_local(file := loader.path):
            return get_code(loader, name)
        source = loader.get_data(file)
        if running and running[-1] in folders:  # it moves with the project
            folder = running[-1]
            _imported.add(Observation("module", os.path.relpath(file, folder), digest(source), folders.index(folder)))
        else:  # such as a plugin's backend
            _imported.add(Observation("module", file, digest(source)))
        return loader.source_to_code(source, file)

    SourceFileLoader.get_code = fresh_code  # type: ignore[method-assign, assignment]


def imported() -> list[Observation]:
    """Lists the local modules that this process has imported, or has failed in."""
    return sorted(_imported, key=str)
