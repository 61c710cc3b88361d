"""Wait for any input of a build to change."""

import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from qpipe.cache import keys
from qpipe.cache.files import visible_files
from qpipe.errors import QpipeError
from qpipe.pipeline import inputs
from qpipe.pipeline.builder import Build
from qpipe.spec.tree import Node

_POLL_SECONDS = 0.3


def _signature(path: Path) -> list[tuple[Path, int, int]]:
    try:
        files = visible_files(path) if path.is_dir() else [path]
        return [(file, file.stat().st_ctime_ns, file.stat().st_size) for file in files]
    except OSError:
        return []


def _spec_files(node: Node) -> Iterator[Path]:
    yield Path(node.location.file)
    for _, child in node.items():
        yield from _spec_files(child)


class Watcher:
    """Polls, which works on every file system. The cache then decides by content what has to run."""

    def __init__(self, specs: Iterable[Path]) -> None:
        self._paths = set(specs)
        self._since = time.time_ns()

    def add(self, build: Build | None) -> None:
        if build:
            self._paths |= {
                *_spec_files(build.project.tree),
                *inputs.named_paths(build.spec),
                *inputs.traced_files(build),
            }
            # A failed step leaves no trace of what it imported.
            self._paths |= {file for folder in keys.code_folders(build.spec) for file in folder.glob("*.py")}

    def add_error(self, error: QpipeError) -> None:
        self._paths |= {Path(error.location.file)} if error.location else set()

    def wait(self) -> None:
        """Returns at once if something changed during the last build."""
        before = {path: _signature(path) for path in self._paths}
        changed_meanwhile = any(changed > self._since for signature in before.values() for _, changed, _ in signature)
        while not changed_meanwhile and all(_signature(path) == signature for path, signature in before.items()):
            time.sleep(_POLL_SECONDS)
        time.sleep(_POLL_SECONDS)  # lets an editor finish saving
        self._since = time.time_ns()
