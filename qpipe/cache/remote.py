"""Reads a second cache, which a team shares, after a miss, and writes to it on request.

Each entry is `<key>/<name>.zip`. `<key>.json` lists them with their observations, since HTTP cannot list a folder.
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
from http import HTTPStatus
from pathlib import Path
from typing import Any, Self, TypeVar

from qpipe.cache import observations, store
from qpipe.errors import ToolError, UsageError
from qpipe.jobs import READS, REMOTE_VARIABLE
from qpipe.text import without_credentials

T = TypeVar("T")
_TIMEOUT_VARIABLE = "QPIPE_REMOTE_TIMEOUT"
_DEFAULT_SECONDS = 10
_SLOWEST_BYTES_PER_SECOND = 250_000
_ENTRIES_PER_KEY = 16
_FOLDER = "qpipe-2"
_MARKER = "README.txt"
"""Every push writes this file. Whoever can read it knows that a name which is refused is merely absent."""
_PAUSES = 0.25, 0.5, 1
"""A transfer waits this many seconds before each retry."""


class Unreachable(Exception):
    """The remote failed. This message is safe to show, but its cause may quote a URL or a signature."""


class Forbidden(Unreachable):
    """The server answered 403, as a bucket also does for a missing name if the user may not list it."""


class Empty(Exception):
    """Nothing shows that the remote was ever pushed to."""


class Damaged(Exception):
    pass


class Remote:
    def __init__(self, url: str, seconds: float) -> None:
        self._url, self._seconds, self.shown = url, seconds, without_credentials(url)
        self.is_read_only = url.lower().startswith(("http://", "https://"))
        self._is_folder, self._is_marked = "://" not in url, False

    @classmethod
    def configured(cls) -> Self | None:
        if not (url := os.environ.get(REMOTE_VARIABLE, "").strip()):
            return None
        seconds = os.environ.get(_TIMEOUT_VARIABLE) or str(_DEFAULT_SECONDS)
        if not re.fullmatch(r"\d*\.?\d+", seconds):
            raise UsageError(f'{_TIMEOUT_VARIABLE} is "{seconds}", which is not a number of seconds')
        return cls(url if "://" in url else str(Path(url).expanduser().absolute()), float(seconds))

    def fetch(self, key: str, code_folders: list[Path], scratch: Path) -> Path | None:
        """Downloads an entry that is valid on this machine, into a folder within `scratch`."""
        self._require_marker(scratch)
        listed = self._listed(key, scratch).items()
        if not (name := next((x for x, seen in listed if observations.are_current(_parsed(seen), code_folders)), None)):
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
        if not (is_whole and observations.are_current(observations.load(folder), code_folders)):
            raise Damaged
        return folder

    def send(self, key: str, entries: list[Path], scratch: Path, *, replace: bool) -> list[Path]:
        """Uploads and returns the missing entries. The list goes last, so it never names an incomplete entry."""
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

    def prepare(self, scratch: Path) -> None:
        """Writes the marker before a push. It creates a missing folder, but a bucket has to exist."""
        if self._is_folder:
            self._in_time(lambda: Path(self._url).mkdir(parents=True, exist_ok=True), Path(os.devnull))
        (scratch / _MARKER).write_text("This is a remote cache of qpipe's, which `qpipe cache push` fills.\n")
        self._put(scratch / _MARKER, _MARKER)

    def _require_marker(self, scratch: Path) -> None:
        """Reads the marker, so that a wrong address or a lack of rights does not look like a series of misses."""
        if not (self._is_folder or self._is_marked):
            if not self._get(_MARKER, scratch / _MARKER, may_be_hidden=not self.is_read_only):
                raise Empty
            self._is_marked = True

    def _listed(self, key: str, scratch: Path) -> dict[str, str]:
        """Returns each entry's observations by its name, the newest first."""
        if not self._get(f"{key}.json", file := scratch / "list.json"):
            return {}
        with suppress(ValueError, LookupError, TypeError):
            listed = json.loads(file.read_bytes())
            if listed["key"] == key and all(re.fullmatch(r"[0-9a-f]{64}", name) for name in listed["entries"]):
                return dict(listed["entries"])
        raise Damaged

    def _get(self, name: str, file: Path, *, may_be_hidden: bool = True) -> bool:
        """Downloads a file, and returns whether it exists."""

        def get() -> bool:
            system, path = self._place(name)
            try:
                system.get_file(path, str(file))
            except FileNotFoundError as error:
                if _s3_code(error) == "NoSuchBucket":
                    raise
                if self._is_folder and not Path(self._url).is_dir():
                    raise Unreachable("there is no such folder") from None
                return False
            return True

        try:
            return self._in_time(get, file)
        except Forbidden:
            if may_be_hidden:
                return False
            raise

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

        # aiohttp heeds HTTPS_PROXY and its like only when told to. botocore always does.
        options = {"client_kwargs": {"trust_env": True}} if self.is_read_only else {}
        try:
            found: tuple[Any, str] = fsspec.core.url_to_fs(self._url, **options)
        except ImportError:
            needed = "qpipe's `s3` extra" if self._url.startswith("s3") else "its package for fsspec"
            raise Unreachable(f"{self._url.partition(':')[0]} needs {needed}") from None
        return found

    def _in_time(self, transfer: Callable[[], T], file: Path) -> T:
        """Runs a transfer with a time limit that grows with the file. A late one cannot be stopped, and is left."""
        result = Future[T]()

        def run() -> None:
            try:
                result.set_result(_with_retries(transfer))
            except Exception as error:
                result.set_exception(_explained(error))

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


def _with_retries(transfer: Callable[[], T]) -> T:
    for pause in _PAUSES:
        try:
            return transfer()
        except Exception as error:
            if not _is_transient(error):
                raise
        time.sleep(pause)
    return transfer()


def _is_transient(error: Exception) -> bool:
    """Tells a busy server or a broken connection from a definite answer."""
    if status := _status(error):
        return status >= 500 or status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
    return not isinstance(error, Unreachable | PermissionError | ValueError)


def _s3_response(error: Exception) -> dict[str, Any]:
    """Finds the server's answer in botocore's error, which s3fs wraps in a plain OSError."""
    response = getattr(error.__cause__, "response", None)
    return response if isinstance(response, dict) else {}


def _s3_code(error: Exception) -> str | None:
    code = str(_s3_response(error).get("Error", {}).get("Code"))
    return code if _s3_response(error) and code.isalpha() else None


def _status(error: Exception) -> int | None:
    status = getattr(error, "status", None) or _s3_response(error).get("ResponseMetadata", {}).get("HTTPStatusCode")
    return status if isinstance(status, int) else None


def _explained(error: Exception) -> Unreachable:
    if isinstance(error, Unreachable):
        return error
    code, status = _s3_code(error), _status(error)
    if code == "NoSuchBucket":
        return Unreachable("there is no such bucket")
    if status:  # wrong or expired credentials are a 403 too, with another code
        kind = Forbidden if status == HTTPStatus.FORBIDDEN and code in (None, "AccessDenied") else Unreachable
        return kind(f"HTTP status {status}" + (f", {code}" if code else ""))
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        return Unreachable(os.strerror(error.errno))
    return Unreachable(type(error).__name__)


class Reader:
    """Reads a remote for one command. Any failure is a miss, and only the first is reported."""

    def __init__(self, remote: Remote, local: store.Store, say: Callable[[str], None]) -> None:
        self._remote, self._local, self._say = remote, local, say
        self._is_lost, self._warning = False, threading.Lock()

    def fetch(self, key: str, code_folders: list[Path], scratch: Path) -> Path | None:
        if self._is_lost or key.startswith(store.UNSHARED):
            return None
        level = "warning"
        try:
            return self._remote.fetch(key, code_folders, scratch)
        except Unreachable as error:
            self._is_lost, problem = True, f"cannot be reached ({error}), so this command goes without it"
        except Empty:
            self._is_lost, level = True, "note"
            problem = "shows no entries; unless nothing has been pushed yet, check its name and your right to read it"
        except Damaged:
            self._local.mark_for_sending(key)
            problem = "has a damaged entry, which `qpipe cache push` will replace"
        if self._warning.acquire(blocking=False):
            self._say(f"{level}: the remote cache {self._remote.shown} {problem}")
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
    """Sends the entries that another machine could use, and returns those that the remote lacked."""
    sent = []
    try:
        remote.prepare(scratch)
        for key, shared in local.shareable(entries).items():
            sent += remote.send(key, shared, scratch, replace=local.is_marked_for_sending(key))
            local.mark_for_sending(key, marked=False)
    except Unreachable as error:
        hint = "what was sent so far is whole; push again for the rest"
        raise ToolError(f"cannot push to {remote.shown}: {error}", hint=hint) from None
    return sent
