"""Note everything that the user's code reads, so that the cache can tell when a result is stale."""

import os
import site
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import safetensors.torch

from qpipe.cache.keys import PACKAGE, Observation, observe
from qpipe.spec.fields import Reference

_NOT_LOCAL = tuple(
    os.path.join(folder, "")  # noqa: PTH118 (for the trailing separator)
    for folder in {
        *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")),
        *(entry for entry in sys.path if entry.endswith("-packages")),
        *(site.getusersitepackages(), str(PACKAGE), "/proc", "/sys", "/dev", "/etc", "/usr/lib", "/usr/share"),
    }
)


def is_local(file: str) -> bool:
    """Installed packages are covered by their versions; anything else is the user's."""
    return file.startswith(os.sep) and not file.startswith(_NOT_LOCAL)


def shown(file: str) -> str:
    """A source file's name, without the parts that depend on where the project or the environment is."""
    if is_local(file) and TRACER.folders:
        return os.path.relpath(file, TRACER.folders[0])
    return file.rpartition(f"-packages{os.sep}")[2]


class Tracer:
    def __init__(self) -> None:
        self.folders: list[Path] = []
        self._seen: dict[tuple[str, int, str], str | None] = {}
        self._written: set[str] = set()
        self._current: int | None = None
        self._busy = threading.local()
        self._hooked = False

    def start(self, folders: list[Path], ignored: Path) -> None:
        self.folders, self._ignored = folders, str(ignored)

    @contextmanager
    def watching(self, reference: Reference) -> Iterator[None]:
        """Run user code in its own folder, noting what it reads."""
        if not self._hooked:
            self._hook()
        outer, self._current = self._current, self.folders.index(reference.folder)
        try:
            with chdir(reference.folder):
                yield
        finally:
            self._current = outer

    def observations(self) -> list[Observation]:
        return [Observation(*what, digest) for what, digest in sorted(self._seen.items())]

    def note(self, kind: str, name: object) -> None:
        if (
            self._current is None
            or getattr(self._busy, "now", False)
            or not isinstance(name, str | bytes | os.PathLike)
        ):
            return
        self._busy.now = True
        try:
            folder, text = self.folders[self._current], os.fsdecode(name)
            if kind != "variable":
                text = os.path.abspath(text)  # noqa: PTH100
                if not is_local(text) or text.startswith(self._ignored) or text in self._written:
                    return
                # Downloaded weights stay where they are when the project moves.
                text = (
                    text
                    if f"{os.sep}.cache{os.sep}" in text.removeprefix(str(folder))
                    else os.path.relpath(text, folder)
                )
            if (kind, self._current, text) not in self._seen:
                self._seen[kind, self._current, text] = observe(kind, folder, text)
        finally:
            self._busy.now = False

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str | os.PathLike):
            if arguments[2] & (os.O_WRONLY | os.O_CREAT):
                self._written.add(os.path.abspath(arguments[0]))  # noqa: PTH100
            else:
                self.note("file", arguments[0])
        elif event in ("os.listdir", "os.scandir") and _called_by_user(sys._getframe(1)):
            self.note("listing", arguments[0] or ".")
        elif event == "ctypes.dlopen" and arguments[0] and os.sep in str(arguments[0]):
            self.note("file", arguments[0])
        elif event == "import":
            self._note_import(arguments[0], arguments[1])

    def _note_import(self, module: str, extension: str | None) -> None:
        """A file that appears beside the model could satisfy an import that failed, or shadow one that did not."""
        self.note("file", extension)
        if self._current is not None and "." not in module:
            for candidate in (f"{module}.py", f"{module}/__init__.py"):
                self.note("file", self.folders[self._current] / candidate)

    def _hook(self) -> None:
        self._hooked = True
        sys.addaudithook(self._audit)
        sys.dont_write_bytecode = True
        get_code = SourceFileLoader.get_code

        def fresh_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            """Python trusts bytecode whose source has kept its size and mtime. We do not."""
            if is_local(loader.path):
                return loader.source_to_code(loader.get_data(loader.path), loader.path)
            return get_code(loader, name)

        SourceFileLoader.get_code = fresh_code  # type: ignore[method-assign, assignment]
        # These raise no audit event.
        self._wrap(type(os.environ), "__getitem__", "variable", position=1)
        self._wrap(os, "stat", "file")
        for module in (safetensors, safetensors.torch):
            self._wrap(module, "safe_open", "file", by_anyone=True)

    def _wrap(self, owner: object, name: str, kind: str, position: int = 0, by_anyone: bool = False) -> None:
        original = getattr(owner, name)

        def noting(*arguments: Any, **keywords: Any) -> Any:
            if self._current is not None and arguments and (by_anyone or _called_by_user(sys._getframe(1))):
                self.note(kind, arguments[position])
            return original(*arguments, **keywords)

        setattr(owner, name, noting)


def _called_by_user(frame: FrameType | None) -> bool:
    """Directly or through the standard library's path helpers, as opposed to by an import or a package."""
    helpers = ("os", "glob", "pathlib", "genericpath", "posixpath", "collections", "_collections_abc")
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in helpers:
        frame = frame.f_back
    return bool(frame and is_local(frame.f_code.co_filename))


TRACER = Tracer()
