"""Waits for any input of a build to change."""

import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from qpipe import plugins
from qpipe.cache import keys
from qpipe.cache.files import visible_files, visible_folders
from qpipe.cache.observations import Observation
from qpipe.errors import QpipeError
from qpipe.pipeline import project
from qpipe.pipeline.builder import Build
from qpipe.spec import merging

_RECHECK_MS = 1_000
"""A network mount sends no events, and nor does a link further up that is pointed elsewhere."""


def _stamps(path: Path) -> dict[Path, tuple[int, int]]:
    """Maps each file at or below a path to the time of its last change and its inode."""
    files, folders = [path], []
    with suppress(OSError):  # it is no folder, or is being removed
        if not path.name.endswith("-packages"):  # which is too large to list, and changes with any installation
            files, folders = visible_files(path), visible_folders(path)
    stamps = dict.fromkeys(folders, (0, 0))  # by name alone, since Python and editors leave files of their own in them
    for file in files:
        with suppress(OSError):
            stamps[file] = (status := file.stat()).st_ctime_ns, status.st_ino
    return stamps


class Watcher:
    """Follows the inputs of builds. Events only wake it: it compares each input with its state before the build."""

    def __init__(self, specs: Iterable[Path]) -> None:
        self._specs = list(map(project.absolute, specs))
        self._before: dict[Path, dict[Path, tuple[int, int]] | None] = {}
        self._start()

    def add(self, build: Build) -> None:
        """Follows the files that a build names, and the modules that it has imported so far."""
        self._follow(keys.named_files(build.spec).values())
        self._modules += build.modules()

    def add_error(self, error: QpipeError) -> None:
        self._follow([project.absolute(error.location.file)] if error.location else [])

    def has_changed(self) -> bool:
        is_stale = not all(seen.holds(folders) for seen, folders in self._modules)
        return is_stale or any(_stamps(path) != before for path, before in self._before.items())

    def wait(self) -> None:
        """Returns when an input has changed, which is at once if that happened during the last build."""
        import watchfiles  # here, since only --watch should pay for loading it

        files = [seen.file(folders) for seen, folders in self._modules]
        files += [file for path, before in self._before.items() for file in (path, *(before or ()))]
        # An editor that saves by renaming replaces the file, so it is the folders that are watched.
        wakeups = watchfiles.watch(
            *{file.parent for file in files},
            watch_filter=None,
            recursive=False,
            rust_timeout=_RECHECK_MS,
            yield_on_timeout=True,
            ignore_permission_denied=True,  # and a folder that is gone, or one more than the system allows
        )
        while not self.has_changed():
            next(wakeups)
        self._start()

    def _start(self) -> None:
        self._modules: list[tuple[Observation, list[Path]]] = []
        self._before, self._since = {path: _stamps(path) for path in self._before}, time.time_ns()
        files = [*plugins.sources(), *(Path(entry) for entry in sys.path if entry.endswith("-packages"))]
        for spec in self._specs:
            files_read: list[Path] = []
            with suppress(QpipeError):  # which the build is about to report
                merging.load(spec, files_read)
            files += files_read
        self._follow(files)

    def _follow(self, paths: Iterable[Path]) -> None:
        for path in set(paths) - self._before.keys():
            stamps = _stamps(path)
            is_newer = any(changed > self._since for changed, _ in stamps.values())
            self._before[path] = None if is_newer else stamps  # the build may have read it before that change
