"""Keeps the cache on disk, with one step's files in each folder `entries/<key>/<digest>/`.

An entry never changes but for its log, appears in one rename, and is named by the digest of its contents. A key has
several entries when its runs imported other code, or when the user's code gave something else. Whatever goes wrong
here is a miss, never an error.
"""

import errno
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import platformdirs

from qpipe.cache import observations
from qpipe.cache.keys import digest, file_digest
from qpipe.cache.observations import Observation
from qpipe.errors import UsageError
from qpipe.jobs import LINES, LOG, READS, REMOTE_VARIABLE, Artifact
from qpipe.text import without_credentials

DEFAULT_LIMIT = 10 << 30
UNSHARED = "own-"
"""A key starts with this if its entries have to stay on this machine."""
_CIRCUMSTANCES = (READS, LINES)
_SECONDS_BETWEEN_PRUNES = 600
_IN_USE_SECONDS = 3600
"""Automatic pruning spares what was used this recently, since another build may be reading it."""


def default_folder() -> Path:
    chosen = os.environ.get("QPIPE_CACHE_DIR")
    if chosen and re.match(r"\s*[A-Za-z][\w+.-]+://", chosen):
        hint = f"give a folder on this machine, and put the URL in {REMOTE_VARIABLE}"
        raise UsageError(f"QPIPE_CACHE_DIR is a URL, {without_credentials(chosen)}", hint=hint)
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("qpipe")


def identity(folder: Path) -> str:
    """Digests a step's results and not what it read, so that later steps stay cached if it gives the same again."""
    aside = [folder / name for name in (LOG, *_CIRCUMSTANCES)]
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path not in aside)
    return digest([(path.relative_to(folder).as_posix(), file_digest(path)) for path in files])


def entry_name(folder: Path, gave: str) -> str:
    return digest(
        [gave, *(file_digest(folder / name) if (folder / name).exists() else None for name in _CIRCUMSTANCES)]
    )


def _size(folder: Path) -> int:
    with suppress(OSError):
        return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    return 0


def last_used(path: Path) -> float:
    with suppress(OSError):
        return path.stat().st_mtime
    return 0


def _touch(entry: Path) -> None:
    with suppress(OSError):
        os.utime(entry)


class Store:
    def __init__(self, root: Path) -> None:
        # Everything is one level down, so that clearing a folder chosen by mistake spares what else is there.
        self.root = root
        self.home = root / "qpipe-store"

    def _entries(self, key: str) -> Iterator[tuple[Path, list[Observation]]]:
        """Yields the entries under a key, most recently used first, without checking their digests."""
        for folder in sorted((self.home / "entries" / key).glob("*"), key=last_used, reverse=True):
            try:
                yield folder, observations.load(folder)
            except (OSError, ValueError, TypeError):
                self._remove(folder)

    def find(self, key: str, code_folders: list[Path]) -> Artifact | None:
        with suppress(OSError):
            for folder, seen in self._entries(key):
                if observations.are_current(seen, code_folders) and (entry := self.intact(folder)):
                    _touch(folder)
                    return entry
        return None

    def intact(self, folder: Path) -> Artifact | None:
        """Checks an entry's digest, and removes the entry if it is damaged."""
        with suppress(OSError):
            if entry_name(folder, gave := identity(folder)) == folder.name:
                return Artifact(folder, gave)
        self._remove(folder)
        return None

    def changes(self, key: str, code_folders: list[Path]) -> list[str]:
        """Says why the most recently used entry under a key is no longer valid."""
        seen = next((seen for folder, seen in self._entries(key) if self.intact(folder)), [])
        return [x.change() for x in seen if not x.holds(code_folders)]

    def add(self, key: str, folder: Path) -> Artifact:
        """Moves a finished folder in. If the cache cannot take it, the folder is used where it is."""
        gave = identity(folder)
        entry = self.home / "entries" / key / entry_name(folder, gave)
        try:
            if entry.exists() and self.intact(entry):
                self._replace_log(folder, entry)
            else:
                entry.parent.mkdir(parents=True, exist_ok=True)
                self._move(folder, entry)
        except OSError:
            if not self.intact(entry):  # or else another command has just added the same
                return Artifact(folder, gave)
        _touch(entry)
        return Artifact(entry, gave)

    def _replace_log(self, folder: Path, entry: Path) -> None:
        """Keeps the newer log, since code that gave the same result may have printed something else."""
        with self._aside() as aside:
            Path(shutil.copy(folder / LOG, aside)).replace(entry / LOG)

    def _move(self, folder: Path, entry: Path) -> None:
        try:
            folder.rename(entry)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            with self._aside() as aside:
                Path(shutil.copytree(folder, aside / "entry")).rename(entry)

    @contextmanager
    def _aside(self) -> Iterator[Path]:
        """Makes a scratch folder on the cache's own file system, from which a rename is atomic."""
        (self.home / "partial").mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.home / "partial", ignore_cleanup_errors=True) as folder:
            yield Path(folder)

    def _remove(self, folder: Path) -> None:
        with suppress(OSError), self._aside() as aside:
            folder.rename(aside / "entry")
            folder.parent.rmdir()

    @contextmanager
    def lock(self, key: str) -> Iterator[None]:
        """Keeps two commands from running one step. That only saves time, so a read-only cache needs no lock."""
        from filelock import FileLock  # slow to import, and only a miss needs it

        with ExitStack() as held:
            with suppress(OSError):
                held.enter_context(FileLock(self.home / "locks" / key))
            yield

    def recall(self, name: str) -> dict[str, dict[str, str]]:
        """Returns the inputs of each step in the last build of a spec, for `qpipe plan` to compare with."""
        with suppress(OSError, ValueError):
            steps = json.loads((self.home / "history" / digest(name)).read_bytes())
            return {step: dict(inputs) for step, inputs in dict(steps).items()}
        return {}

    def remember(self, name: str, steps: dict[str, dict[str, str]]) -> None:
        with suppress(OSError):
            (self.home / "history").mkdir(parents=True, exist_ok=True)
            (self.home / "history" / digest(name)).write_text(json.dumps(steps))

    def shareable(self, entries: Iterable[Path]) -> dict[str, list[Path]]:
        """Groups by key the entries that are intact and that another machine could use."""
        found: dict[str, list[Path]] = {}
        for folder in dict.fromkeys(entries):
            if not (key := folder.parent.name).startswith(UNSHARED) and folder.is_dir() and self.intact(folder):
                found.setdefault(key, []).append(folder)
        return found

    def mark_for_sending(self, key: str, *, marked: bool = True) -> None:
        """Makes the next push send a key's entries, even if the remote lists them already."""
        with suppress(OSError):
            if marked:
                (self.home / "resend").mkdir(parents=True, exist_ok=True)
                (self.home / "resend" / key).touch()
            else:
                (self.home / "resend" / key).unlink()

    def is_marked_for_sending(self, key: str) -> bool:
        return (self.home / "resend" / key).exists()

    def usage(self) -> dict[Path, int]:
        """Returns the size of each entry, least recently used first."""
        return {folder: _size(folder) for folder in sorted(self.home.glob("entries/*/*"), key=last_used)}

    def prune(self, limit: int, spare_seconds: float = 0) -> None:
        sizes = self.usage()
        total = sum(sizes.values())
        for folder, size in sizes.items():
            if total > limit and time.time() - last_used(folder) >= spare_seconds:
                self._remove(folder)
                total -= size
        for abandoned in self.home.glob("partial/*"):
            if time.time() - last_used(abandoned) > _IN_USE_SECONDS:
                shutil.rmtree(abandoned, ignore_errors=True)

    def prune_if_due(self, limit: int) -> None:
        """Prunes only now and then, since measuring a large cache takes seconds."""
        stamp = self.home / f"pruned-to-{limit}"
        if not 0 <= time.time() - last_used(stamp) < _SECONDS_BETWEEN_PRUNES:
            with suppress(OSError):
                stamp.touch()
            self.prune(limit, _IN_USE_SECONDS)

    def clear(self) -> None:
        shutil.rmtree(self.home, ignore_errors=True)
