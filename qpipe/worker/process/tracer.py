"""Note everything that the user's code reads, so that the cache can tell when a result is stale.

Whatever Python reads is noted, whoever asks for it. Whatever might read past Python, such as another process or native
code that is not known here, is noted as unseen, and then the step runs on every build.
"""

import itertools
import os
import re
import site
import sys
import sysconfig
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import chdir, contextmanager
from pathlib import Path
from types import ModuleType

from qpipe.cache.keys import PACKAGE, digest, search_path
from qpipe.cache.observations import Kind, Observation, observe
from qpipe.jobs import FIXED_VARIABLES, REMOTE_VARIABLE
from qpipe.spec.fields import Reference
from qpipe.worker.process import hooks
from qpipe.worker.process.imports import IMPORTS


def _prefixes(*folders: object) -> tuple[str, ...]:
    return tuple(f"{folder}{os.sep}" for folder in folders)


_INSTALLED = _prefixes(
    *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")),
    *(entry for entry in sys.path if entry.endswith("-packages")),
    *(site.getusersitepackages(), PACKAGE),
)
_END_OF_NOTED = "_qpipe_end_of_noted_modules"
"""A mark in `sys.modules`. Even to compare the names before it, a fork would have to copy their pages."""
_KERNEL = _prefixes("/proc", "/sys")
_SYSTEM = _prefixes("/dev", "/etc", "/usr/lib", "/usr/share")


def is_local(file: str) -> bool:
    """Installed packages count as a whole; anything else is the user's."""
    return file.startswith(os.sep) and not f"{file}{os.sep}".startswith(_INSTALLED)


def _local_file(module: object) -> str | None:
    file = getattr(module, "__dict__", {}).get("__file__")
    return file if isinstance(file, str) and is_local(file) else None


def shown(file: str) -> str:
    """A source file's name, without the parts that depend on where the project or the environment is."""
    if is_local(file) and TRACER.folders:
        return os.path.relpath(file, TRACER.folders[0])
    return file.rpartition(f"-packages{os.sep}")[2]


class Tracer:
    def __init__(self) -> None:
        self.folders: list[Path] = []
        self._seen: dict[tuple[str, int | None, str], Observation] = {}
        self._written: set[str] = set()
        self._current: Reference | None = None
        self._busy = threading.local()
        self._is_hooked = False
        self._local_modules: list[str] = []

    def note_loaded_modules(self) -> None:
        """In the server, so that no job has to look at thousands that are not the user's."""
        self._local_modules = [name for name, module in list(sys.modules.items()) if _local_file(module)]
        sys.modules.pop(_END_OF_NOTED, None)
        sys.modules[_END_OF_NOTED] = ModuleType(_END_OF_NOTED)

    def start(self, folders: list[Path], ignored: Iterable[Path]) -> None:
        """`ignored` are the job's own folders and those of its parents, which the key covers."""
        self.folders, self._ignored = folders, _KERNEL + _prefixes(*ignored)
        IMPORTS.is_users_code = lambda: self.code
        self._environment = dict(os.environ)
        self._variables = observe("variables", "")

    @contextmanager
    def watching(self, reference: Reference) -> Iterator[None]:
        """Run user code in its own folder, noting what it reads."""
        if not self._is_hooked:
            self._is_hooked = True
            hooks.install(self, is_local)
        outer, self._current = self._current, reference
        try:
            with chdir(reference.folder):
                yield
        finally:
            self._current = outer

    @property
    def code(self) -> Reference | None:
        """The user's code that is running, unless the tracer itself is."""
        return None if getattr(self._busy, "now", False) else self._current

    def observations(self) -> list[Observation]:
        """With the local modules that anything else has imported, such as a plugin's backend."""
        self._current = None
        known = {seen.given for seen in self._seen.values()}
        newer = itertools.takewhile(lambda name: name != _END_OF_NOTED, reversed(sys.modules))
        for name in (*self._local_modules, *newer):
            if (file := _local_file(sys.modules.get(name))) and file not in known and Path(file).is_file():
                self._add(Observation("file", None, file, observe("file", file)))
        return sorted(self._seen.values(), key=lambda seen: (seen.kind, seen.name, str(seen.folder)))

    def _add(self, seen: Observation) -> None:
        self._seen.setdefault((seen.kind, seen.folder, seen.name), seen)

    @contextmanager
    def _looking(self) -> Iterator[None]:
        self._busy.now = True
        try:
            yield
        finally:
            self._busy.now = False

    def unseen(self, deed: str) -> None:
        self._add(Observation("unseen", None, deed, None))

    def variable(self, name: str) -> None:
        """As the job found it, since the code may set it itself."""
        if name not in (*FIXED_VARIABLES, REMOTE_VARIABLE):
            value = self._environment.get(name)
            self._add(Observation("variable", None, name, None if value is None else digest(value)))

    def variables(self) -> None:
        self._add(Observation("variables", None, "the environment", self._variables))

    def module(self, name: str, package_folders: Sequence[str] | None) -> None:
        """A file that appears where Python looks could satisfy an import that failed, or shadow one that did not."""
        with self._looking():
            if package_folders is None:
                self._add(Observation("module", None, name, observe("module", name)))
            folders = [Path(x).absolute() for x in package_folders or sys.path]
            stems = [x / name.rpartition(".")[2] for x in folders if x not in search_path() and is_local(str(x))]
            candidates = [file for stem in stems for file in (stem / "__init__.py", Path(f"{stem}.py"))]
            missing = list(itertools.takewhile(lambda file: not file.exists(), candidates))
        for file in missing:
            self.path("file", file)

    def written(self, name: object) -> None:
        """What the code has written from the start is no input."""
        if isinstance(name, str | bytes | os.PathLike):
            self._written.add(str(Path(os.fsdecode(name)).absolute()))

    def path(self, kind: Kind, name: object) -> None:
        if not (code := self.code) or not isinstance(name, str | bytes | os.PathLike):
            return
        given = Path(os.fsdecode(name))
        whole = str(given.absolute())
        if (within := whole.partition(f"-packages{os.sep}")[2]) and not is_local(whole):
            IMPORTS.note(re.split(r"[-./]", within)[0])
        if not is_local(whole) or f"{whole}{os.sep}".startswith(self._ignored) or whole in self._written:
            return
        with self._looking():
            relative = _from_project(Path(whole), code.folder)
            key = (kind, self.folders.index(code.folder), relative) if relative else (kind, None, whole)
            is_absolute = bool(relative) and given.is_absolute()
            if key not in self._seen or (is_absolute and not self._seen[key].given):
                found = self._seen[key].digest if key in self._seen else observe(kind, whole)
                self._seen[key] = Observation(kind, key[1], key[2], found, whole if is_absolute else None)


def _from_project(path: Path, folder: Path) -> str | None:
    """None for what stays where it is when the project moves. No `..` is cancelled, since it may follow a link."""
    real = folder.resolve()
    for home in (folder, real):
        if path.is_relative_to(home):
            return str(path.relative_to(home))
    if ".cache" in path.parts or str(path).startswith(_SYSTEM):
        return None
    shared = os.path.commonpath([path, real])
    return str(os.path.relpath(shared, real) / path.relative_to(shared))


TRACER = Tracer()
