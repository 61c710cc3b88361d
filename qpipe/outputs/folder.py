"""Manages an output folder, in which qpipe replaces its own files and never anyone else's."""

import fcntl
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from qpipe.cache.keys import digest, file_digest
from qpipe.errors import StageError, UsageError

MANIFEST = ".qpipe-files.json"
SOURCES_MARK = "_program.h"
_RESULTS = ("*.pte", f"*{SOURCES_MARK}", "results.json")
"""A folder is there for one of these: a program, or the results of a sweep."""
_PARTIAL = ".qpipe-partial"
_CHUNK = 1 << 20


@dataclass(frozen=True)
class Stored:
    """Refers to a file in the cache, which may be too large to load into memory."""

    path: Path
    sha256: str

    @classmethod
    def at(cls, path: Path) -> Self:
        with _in_the_cache():
            return cls(path, file_digest(path))

    def chunks(self) -> Iterator[bytes]:
        seen = hashlib.sha256()
        with _in_the_cache(), self.path.open("rb") as file:
            while chunk := file.read(_CHUNK):
                seen.update(chunk)
                yield chunk
            if seen.hexdigest() != self.sha256:
                raise OSError

    def __bytes__(self) -> bytes:
        return b"".join(self.chunks())


@contextmanager
def _in_the_cache() -> Iterator[None]:
    try:
        yield
    except OSError:
        raise StageError("the cache changed during the build", hint="run it again") from None


Content = bytes | Stored


class Folder:
    """Keeps the digests of what qpipe wrote in a manifest. A file that has been edited since is the user's.

    `results` name the program or the results.json that the folder is for. A folder that holds another is refused.
    """

    def __init__(self, path: Path, *results: str) -> None:
        self.path, self._results = path, results

    def lists(self, name: str) -> bool:
        return name in self._manifest()

    def _manifest(self) -> dict[str, list[str]]:
        with suppress(OSError, ValueError, TypeError):
            listed = dict(json.loads((self.path / MANIFEST).read_bytes()))
            return {
                name: list(digests)
                for name, digests in listed.items()
                if ".." not in Path(name).parts and name[:1] != "/"
            }
        return {}

    def _is_ours(self, name: str, manifest: Mapping[str, list[str]]) -> bool:
        file = self.path / name
        return file.is_file() and not file.is_symlink() and file_digest(file) in manifest.get(name, ())

    def require_free(self, names: Iterable[str]) -> None:
        manifest = self._manifest()
        with self._reporting():
            if blocker := next((x for x in (self.path, *self.path.parents) if x.exists() and not x.is_dir()), None):
                raise UsageError(f"cannot write to {self.path}: {blocker} is a file", hint="choose another --out")
            if other := next(self._other_results(manifest), None):
                stem = _stem(other)
                hint = f"give each its own --out, such as a folder within this one; or remove {stem}.* from it"
                raise UsageError(f"{self.path} holds {other}, whose files {self._results[0]} would replace", hint=hint)
            for name in names:
                if os.path.lexists(self.path / name) and not self._is_ours(name, manifest):
                    what = "has been changed since qpipe wrote it" if name in manifest else "was not written by qpipe"
                    raise UsageError(f"{self.path / name} {what}", hint="move it away, or choose another --out")

    def _other_results(self, manifest: Mapping[str, list[str]]) -> Iterator[str]:
        """Yields the other results of which any file is left, such as a program's C array."""
        for name in manifest if self._results else ():
            if name not in self._results and "/" not in name and any(map(Path(name).match, _RESULTS)):
                own = (x for x in manifest if x.startswith(f"{_stem(name)}."))
                if any((self.path / x).exists() for x in own):
                    yield name

    def write(self, files: Mapping[str, Content], supersedes: Callable[[str], bool] = lambda _: True) -> None:
        """Writes all files completely, and only then moves them into place, in the order given.

        A stored file that is there already is left alone, so that firmware is not compiled again.
        """
        digests = {name: x.sha256 if isinstance(x, Stored) else digest(x) for name, x in files.items()}
        self.require_free([])
        with self._reporting(), self._locked():
            old = self._manifest()
            # A kill at any point leaves each file as one of the versions that this lists.
            both = old | {name: [*old.get(name, []), digests[name]] for name in files}
            stored = (name for name, content in files.items() if isinstance(content, Stored))
            kept = {name for name in stored if self._is_ours(name, {name: [digests[name]]})}
            new = [name for name in files if name not in kept]
            self.require_free(name for name in new if not self._is_ours(name, both))
            partial = {name: (self.path / name).with_name(f".{Path(name).name}{_PARTIAL}") for name in new}
            try:
                for name, file in partial.items():
                    _write(file, files[name])
                self._save(both)
                for name, file in partial.items():
                    file.replace(self.path / name)
            finally:
                for file in partial.values():
                    with suppress(OSError):
                        file.unlink()
            for name in [name for name in old if name not in files and supersedes(name)]:
                self._remove(name, old)
                del old[name]
            self._save(old | {name: [digests[name]] for name in files})

    def clear(self) -> None:
        """Removes what qpipe wrote, and the folder if that was all."""
        if self._manifest():
            self.write({})
            with suppress(OSError):
                (self.path / MANIFEST).unlink()
                self.path.rmdir()

    def _remove(self, name: str, manifest: Mapping[str, list[str]]) -> None:
        if self._is_ours(name, manifest):
            (self.path / name).unlink()
            with suppress(OSError):
                for parent in Path(name).parents[:-1]:
                    (self.path / parent).rmdir()

    def _save(self, manifest: Mapping[str, list[str]]) -> None:
        partial = self.path / f"{MANIFEST}{_PARTIAL}"
        partial.write_text(json.dumps(manifest, indent=1))
        partial.replace(self.path / MANIFEST)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            with suppress(OSError):  # some network file systems have no locks
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageError(f"cannot write to {self.path}: {error.strerror}", hint="choose another --out") from None


def _stem(result: str) -> str:
    return result.removesuffix(SOURCES_MARK) if result.endswith(SOURCES_MARK) else Path(result).stem


def _write(file: Path, content: Content) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("wb") as stream:
        stream.writelines(content.chunks() if isinstance(content, Stored) else [content])
