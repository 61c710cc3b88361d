"""Wait for any input of a build to change."""

import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from qpipe import plugins
from qpipe.cache.files import visible_files, visible_folders
from qpipe.cache.observations import Observation
from qpipe.errors import QpipeError
from qpipe.pipeline import inputs
from qpipe.pipeline.builder import Build
from qpipe.spec.tree import Node

_POLL_SECONDS = 0.3


def _signature(path: Path) -> list[tuple[Path, int, int]]:
    try:
        files = [*visible_files(path), *visible_folders(path)] if path.is_dir() else [path]
        return [(file, file.stat().st_ctime_ns, file.stat().st_size) for file in files]
    except OSError:
        return []


def _spec_files(node: Node) -> Iterator[Path]:
    yield Path(node.location.file)
    for _, child in node.items():
        yield from _spec_files(child)


def _stamp(path: Path) -> list[tuple[int, int, int]]:
    """Of a path itself and of what it links to. A folder's changes when its listing does."""
    try:
        return [(x.st_ino, x.st_ctime_ns, x.st_size) for x in (path.lstat(), path.stat())]
    except (OSError, ValueError):
        return []


class Watcher:
    """Polls, which works on every file system. The cache then decides by content what has to run."""

    def __init__(self, specs: Iterable[Path]) -> None:
        self._paths = {*specs, *plugins.sources()}
        self._modules: list[tuple[Observation, list[Path]]] = []
        self._since = time.time_ns()

    def add(self, build: Build | None) -> None:
        if build:
            self._paths |= {*_spec_files(build.project.tree), *inputs.named_paths(build.spec)}
            self._modules += build.modules()

    def add_error(self, error: QpipeError) -> None:
        self._paths |= {Path(error.location.file)} if error.location else set()

    def wait(self) -> None:
        """Returns at once if something changed during the last build."""
        changes = self._changes()
        while not next(changes):
            time.sleep(_POLL_SECONDS)
        time.sleep(_POLL_SECONDS)  # lets an editor finish saving
        self._modules, self._since = [], time.time_ns()

    def _changes(self) -> Iterator[bool]:
        """For each poll, whether to build again."""
        named = {path: _signature(path) for path in self._paths}
        yield any(changed > self._since for signature in named.values() for _, changed, _ in signature)
        stamps: dict[int, object] = {}
        installed = list(map(_stamp, _package_folders()))
        while True:
            stale = False
            for index, (seen, folders) in enumerate(self._modules):
                stamp = _stamp(seen.file(folders))
                stale = stale or (stamp != stamps.get(index) and not seen.holds(folders))
                stamps[index] = stamp
            is_reinstalled = installed != list(map(_stamp, _package_folders()))
            yield stale or is_reinstalled or any(_signature(path) != before for path, before in named.items())


def _package_folders() -> list[Path]:
    return [Path(entry) for entry in sys.path if entry.endswith("-packages")]
