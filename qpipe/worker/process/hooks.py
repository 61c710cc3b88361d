"""Every way in which Python code reaches outside its process, each passed on to the tracer."""

import os
import stat
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

import safetensors.numpy
import safetensors.torch
import torch

from qpipe.worker.toolchain import private

if TYPE_CHECKING:
    from qpipe.worker.process.tracer import Tracer

_STATUS = os.stat
_STARTS_A_PROCESS = ("os.exec", "os.fork", "os.forkpty", "os.posix_spawn", "os.spawn", "os.system", "subprocess.Popen")
_READS_THROUGH_PYTHON = (
    *("numpy", "scipy", "sklearn", "pandas", "_cyutility", "PIL", "torch", "yaml", "regex", "markupsafe"),
    *("charset_normalizer", "matplotlib", "kiwisolver", "contourpy", "psutil"),
)
"""Packages whose native code opens no file of the user's by itself, but through the calls that are wrapped here."""
_ZOOS = ("timm", "torchvision")
"""They download into files, which are then read like any other."""
_SEARCHES_FOR_CODE = ("importlib", "importlib_metadata", "inspect", "linecache", "zipimport")
_IGNORES_TIMES = frozenset({"exists", "isfile", "isdir", "is_file", "is_dir", "getsize", "samefile"})


def install(tracer: "Tracer", is_local: Callable[[str], bool]) -> None:
    hooks = _Hooks(tracer, is_local)
    sys.addaudithook(hooks.audit)
    sys.meta_path.insert(0, hooks)
    sys.dont_write_bytecode = True
    get_code = SourceFileLoader.get_code

    def fresh_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        """Python trusts bytecode whose source has kept its size and mtime. We do not."""
        if is_local(loader.path):
            return loader.source_to_code(loader.get_data(loader.path), loader.path)
        return get_code(loader, name)

    SourceFileLoader.get_code = fresh_code  # type: ignore[method-assign, assignment]
    # These raise no audit event.
    hooks.wrap(type(os.environ), "__getitem__", hooks.environment)
    hooks.wrap(type(os.environ), "__iter__", hooks.environment)
    hooks.wrap(BaseProcess, "start", lambda *_: tracer.unseen("starts a process"))
    hooks.wrap(os, "readlink", lambda caller, given: hooks.looks(caller, "link", given[0]))
    for name in ("stat", "lstat"):
        hooks.wrap(os, name, hooks.status)
    hooks.wrap(os, "access", lambda _, given: tracer.path("file", given[0]))
    for module in (safetensors, safetensors.numpy, safetensors.torch):
        hooks.wrap(module, "safe_open", hooks.native_call)
    for owner, name in (*private.native_calls(), (torch, "from_file"), (torch.UntypedStorage, "from_file")):
        hooks.wrap(owner, name, hooks.native_call)


class _Hooks:
    def __init__(self, tracer: "Tracer", is_local: Callable[[str], bool]) -> None:
        self.tracer, self.is_local = tracer, is_local

    def wrap(self, owner: object, name: str, note: Callable[[FrameType, list[Any]], object]) -> None:
        original = getattr(owner, name)

        def noting(*arguments: Any, **keywords: Any) -> Any:
            if self.tracer.code and (given := [*arguments, *keywords.values()]):
                note(sys._getframe(1), given)
            return original(*arguments, **keywords)

        for supporting in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if owner is os and original in supporting:  # `shutil` asks these
                supporting.add(noting)
        setattr(owner, name, noting)

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> None:
        """As the first finder, which finds nothing."""
        if self.tracer.code:
            self.tracer.module(name, path)

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not (code := self.tracer.code):
            return
        if event == "open":
            self._open(arguments[0], arguments[2])
        elif event in ("os.listdir", "os.scandir"):
            self._list(sys._getframe(1), arguments[0] or ".", gives_times=event == "os.scandir")
        elif event in _STARTS_A_PROCESS and not self._is_importing_a_package():
            self.tracer.unseen("starts a process")
        elif event == "socket.connect" and code.module not in _ZOOS:
            self.tracer.unseen("opens a connection")
        elif event == "sqlite3.connect":
            self.tracer.unseen("uses sqlite3")
        elif event == "import" and arguments[1]:
            self._load_native(arguments[0].partition(".")[0], arguments[1], code.module in _ZOOS)
        elif event == "ctypes.dlopen":
            self._load_native(_package(sys._getframe(1), "ctypes", "torch"), arguments[0], code.module in _ZOOS)

    def _open(self, name: object, flags: int) -> None:
        if flags & (os.O_TRUNC | os.O_EXCL):
            self.tracer.written(name)
        elif isinstance(name, str | bytes | os.PathLike) and not flags & os.O_WRONLY:
            self.tracer.path("file", name)
            with suppress(OSError, ValueError):
                if stat.S_ISFIFO(_STATUS(name).st_mode):
                    self.tracer.unseen("reads a pipe")

    def _load_native(self, package: str, file: object, for_a_zoo: bool) -> None:
        self.tracer.path("file", file if os.sep in str(file) else None)
        is_known = package in _READS_THROUGH_PYTHON or package in _ZOOS or package in sys.stdlib_module_names
        if not (is_known or for_a_zoo or package.endswith("__mypyc")):  # which is Python, compiled
            self.tracer.unseen(f"uses the native code of {package}")

    def environment(self, caller: FrameType, given: list[Any]) -> None:
        if _package(caller, "os", "collections", "_collections_abc") == "urllib":
            return  # it reads every variable in search of a proxy, which changes no download
        if len(given) > 1:
            self.tracer.variable(os.fsdecode(given[1]))
        else:
            self.tracer.variables()

    def looks(self, caller: FrameType, kind: Any, name: object) -> None:
        """Python's own search for modules lists their folders, and `find_spec` covers that more narrowly."""
        if _package(caller, "os", "pathlib", "posixpath", "genericpath") not in _SEARCHES_FOR_CODE:
            self.tracer.path(kind, name)

    def status(self, caller: FrameType, given: list[Any]) -> None:
        asking = caller.f_back if caller.f_code.co_name == "stat" and caller.f_back else caller
        if asking.f_code.co_name in ("islink", "is_symlink", "lexists", "_joinrealpath", "realpath", "resolve"):
            return  # a link is noted when it is read
        self.looks(caller, "file", given[0])
        if asking.f_code.co_name not in _IGNORES_TIMES:
            self.looks(caller, "time", given[0])

    def _list(self, caller: FrameType, folder: object, gives_times: bool) -> None:
        self.looks(caller, "listing", folder)
        # An entry's `stat` is native. Only the standard library's walks are known not to call it.
        if gives_times and isinstance(folder, str | os.PathLike) and _package(caller) not in ("os", "glob", "pathlib"):
            with suppress(OSError):
                for child in Path(folder).iterdir():
                    self.looks(caller, "time", child)

    def native_call(self, _: FrameType, given: list[Any]) -> None:
        """Any argument may be a path, as that of torchvision's operator `read_file` is."""
        for text in given:
            if isinstance(text, str | os.PathLike) and os.path.isfile(text):  # noqa: PTH113 (which never raises)
                self.tracer.path("file", text)

    def _is_importing_a_package(self) -> bool:
        """As when one asks the system where a library is. The key covers what comes of that."""
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        file = frame.f_code.co_filename if frame else ""
        return file.startswith(os.sep) and not self.is_local(file)


def _package(frame: FrameType | None, *helpers: str) -> str:
    """Of the nearest caller that is none of the helpers."""
    while frame:
        if (name := str(frame.f_globals.get("__name__")).partition(".")[0]) not in helpers:
            return name
        frame = frame.f_back
    return ""
