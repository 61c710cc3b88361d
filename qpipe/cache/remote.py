"""A second cache, which a team shares: read on a miss, and written on request.

`<key>.json` lists a key's entries with their observations, since HTTP cannot list a folder. `<key>/<name>.zip` is one.
"""

import json
import os
import re
import shutil
import threading
import time
import uuid
import zipfile
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

from qpipe.cache import observations, store
from qpipe.errors import ToolError, UsageError
from qpipe.jobs import READS, REMOTE_VARIABLE
from qpipe.text import without_credentials

T = TypeVar("T")
_PATIENCE = "QPIPE_REMOTE_TIMEOUT"
_DEFAULT_SECONDS = 10
_SLOWEST_BYTES_PER_SECOND = 250_000
_ENTRIES_PER_KEY = 16
_FOLDER = "qpipe-2"


class Unreachable(Exception):
    """Its text is safe to show. That of the cause may not be, since it can quote a URL or a signature."""


class Damaged(Exception):
    pass


class Remote:
    def __init__(self, url: str, seconds: float) -> None:
        self._url, self._seconds, self.shown = url, seconds, without_credentials(url)
        self.is_read_only = url.lower().startswith(("http://", "https://"))

    @classmethod
    def configured(cls) -> Self | None:
        if not (url := os.environ.get(REMOTE_VARIABLE, "").strip()):
            return None
        seconds = os.environ.get(_PATIENCE) or str(_DEFAULT_SECONDS)
        if not re.fullmatch(r"\d*\.?\d+", seconds):
            raise UsageError(f'{_PATIENCE} is "{seconds}", which is not a number of seconds')
        return cls(url if "://" in url else str(Path(url).expanduser().absolute()), float(seconds))

    def fetch(self, key: str, code_folders: list[Path], scratch: Path) -> Path | None:
        """An entry that serves here, in a folder within `scratch`."""
        listed = self._listed(key, scratch).items()
        if not (name := next((x for x, seen in listed if observations.hold(_parsed(seen), code_folders)), None)):
            return None
        if not self._get(f"{key}/{name}.zip", archive := scratch / "entry.zip"):
            raise Damaged
        try:
            with zipfile.ZipFile(archive) as packed:
                packed.extractall(folder := scratch / "entry")
            is_whole = store.entry_name(folder, store.identity(folder)) == name
        except Exception:  # each of its checks and codecs has an exception of its own
            raise Damaged from None
        archive.unlink()
        # The list has no digest, so the entry's own observations decide.
        if not (is_whole and observations.hold(observations.load(folder), code_folders)):
            raise Damaged
        return folder

    def send(self, key: str, entries: list[Path], scratch: Path, *, replace: bool) -> list[Path]:
        """Gives those that were not there. The list goes last, so it never names an entry that is not whole."""
        try:
            listed = {} if replace else self._listed(key, scratch)
        except Damaged:
            listed = {}
        if missing := [entry for entry in entries if entry.name not in listed]:
            for entry in missing:
                self._put(Path(shutil.make_archive(str(scratch / "entry"), "zip", entry)), f"{key}/{entry.name}.zip")
            added = {x.name: (x / READS).read_text() if (x / READS).exists() else "[]" for x in reversed(missing)}
            newest = dict(list((added | listed).items())[:_ENTRIES_PER_KEY])
            (scratch / "list.json").write_text(json.dumps({"key": key, "entries": newest}))
            self._put(scratch / "list.json", f"{key}.json")
        return missing

    def make_folder(self) -> None:
        """If it is one. A bucket has to exist."""
        if "://" not in self._url:
            self._in_time(lambda: Path(self._url).mkdir(parents=True, exist_ok=True), Path(os.devnull))

    def _listed(self, key: str, scratch: Path) -> dict[str, str]:
        """The observations of each entry by its name, the newest first."""
        if not self._get(f"{key}.json", file := scratch / "list.json"):
            return {}
        with suppress(ValueError, LookupError, TypeError):
            listed = json.loads(file.read_bytes())
            if listed["key"] == key and all(re.fullmatch(r"[0-9a-f]{64}", name) for name in listed["entries"]):
                return dict(listed["entries"])
        raise Damaged

    def _get(self, name: str, file: Path) -> bool:
        """Whether it is there."""

        def get() -> bool:
            system, path = self._place(name)
            try:
                system.get_file(path, str(file))
            except FileNotFoundError:
                if "://" not in self._url and not Path(self._url).is_dir():
                    raise Unreachable("there is no such folder") from None
                return False
            return True

        return self._in_time(get, file)

    def _put(self, file: Path, name: str) -> None:
        def put() -> None:
            system, path = self._place(name)
            if "file" not in system.protocol:
                system.put_file(str(file), path)
                return
            # Unlike a bucket, a folder would show a reader half a file.
            system.makedirs(str(Path(path).parent), exist_ok=True)
            system.put_file(str(file), partial := f"{path}.{uuid.uuid4().hex}.partial")
            system.mv(partial, path)

        self._in_time(put, file)

    def _place(self, name: str) -> tuple[Any, str]:
        system, root = self._system
        root, mark, query = root.partition("?") if self.is_read_only else (root, "", "")
        return system, f"{root.rstrip('/')}/{_FOLDER}/{name}{mark}{query}"

    @cached_property
    def _system(self) -> tuple[Any, str]:
        import fsspec  # slow to import, and only a miss needs it

        try:
            found: tuple[Any, str] = fsspec.core.url_to_fs(self._url)
        except ImportError:
            needed = "qpipe's `s3` extra" if self._url.startswith("s3") else "its package for fsspec"
            raise Unreachable(f"{self._url.partition(':')[0]} needs {needed}") from None
        return found

    def _in_time(self, transfer: Callable[[], T], file: Path) -> T:
        """The limit grows with the file. Nothing can stop a transfer that passes it, so its thread is left behind."""
        result = Future[T]()

        def run() -> None:
            try:
                result.set_result(transfer())
            except Exception as error:
                result.set_exception(error if isinstance(error, Unreachable) else Unreachable(_cause(error)))

        threading.Thread(target=run, daemon=True).start()
        started = time.monotonic()
        while not wait([result], 0.1).done:
            size = file.stat().st_size if file.exists() else 0
            if time.monotonic() - started > self._seconds + size / _SLOWEST_BYTES_PER_SECOND:
                raise Unreachable(f"no answer within {self._seconds:g} s")
        return result.result()


def _parsed(saved: str) -> list[observations.Observation]:
    try:
        return observations.parse(saved)
    except (ValueError, TypeError):
        raise Damaged from None


def _cause(error: Exception) -> str:
    if isinstance(status := getattr(error, "status", None), int):
        return f"HTTP status {status}"
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        return os.strerror(error.errno)
    return type(error).__name__


class Reader:
    """One command's use of a remote. Whatever goes wrong there is a miss, and is said once."""

    def __init__(self, remote: Remote, local: store.Store, say: Callable[[str], None]) -> None:
        self._remote, self._local, self._say = remote, local, say
        self._is_lost, self._warning = False, threading.Lock()

    def fetch(self, key: str, code_folders: list[Path], scratch: Path) -> Path | None:
        if self._is_lost or key.startswith(store.UNSHARED):
            return None
        try:
            return self._remote.fetch(key, code_folders, scratch)
        except Unreachable as error:
            self._is_lost, problem = True, f"cannot be reached ({error}), so this command goes without it"
        except Damaged:
            self._local.mark_for_sending(key)
            problem = "has a damaged entry, which `qpipe cache push` will replace"
        if self._warning.acquire(blocking=False):
            self._say(f"warning: the remote cache {self._remote.shown} {problem}")
        return None


def writable() -> Remote:
    if not (remote := Remote.configured()):
        raise UsageError(
            "there is no remote cache", hint=f"set {REMOTE_VARIABLE} to a folder, or to s3://bucket/prefix"
        )
    if remote.is_read_only:
        raise UsageError(f"{remote.shown} can only be read", hint="push to the folder or the bucket that it serves")
    return remote


def push(local: store.Store, entries: list[Path], remote: Remote, scratch: Path) -> list[Path]:
    """Send those of the entries that could serve elsewhere. Gives those that were not there."""
    sent = []
    try:
        remote.make_folder()
        for key, shared in local.shareable(entries).items():
            sent += remote.send(key, shared, scratch, replace=local.is_marked_for_sending(key))
            local.mark_for_sending(key, marked=False)
    except Unreachable as error:
        hint = "what was sent so far is whole; push again for the rest"
        raise ToolError(f"cannot push to {remote.shown}: {error}", hint=hint) from None
    return sent
