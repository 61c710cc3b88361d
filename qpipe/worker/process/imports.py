"""Finds which modules a job uses.

The server has loaded most of them before the job, so `sys.modules` cannot tell. Instead each import is noted, even of
a module that is loaded already. A job uses what it imports itself, and what those modules imported in their time.
"""

import builtins
import functools
import importlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import DistributionFinder
from importlib.util import resolve_name
from pathlib import Path, PurePosixPath
from types import FrameType, ModuleType
from typing import Any

from qpipe.cache import code
from qpipe.cache.keys import PACKAGE
from qpipe.cache.observations import Observation, of_package, of_source

_IMPORT_MACHINERY = ("importlib", "_frozen_importlib", "_frozen_importlib_external", "pkgutil", __name__)


class Imports:
    def __init__(self) -> None:
        self._always: set[str] = set()
        self._always_seen: set[Observation] = set()
        self._edges: dict[str, set[str]] = {}
        self._statements: set[tuple[Any, ...]] = set()
        self._journal: int | None = None

    def install(self) -> None:
        """Starts noting imports. What is loaded by now counts for every job, and the code is read as it is now."""
        self._always = set(sys.modules)
        code.everything()
        statement, function = builtins.__import__, importlib.import_module

        def by_statement(
            name: str, globals: Mapping[str, Any] | None = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> ModuleType:
            importer = globals.get("__name__") if globals else None
            if (key := (importer, name, level, *(fromlist or ()))) not in self._statements:
                self._statements.add(key)
                whole = _absolute("." * level + name, globals.get("__package__") if globals else None)
                self.note(whole, *(f"{whole}.{item}" for item in fromlist or ()), importer=importer)
            return statement(name, globals, locals, fromlist, level)

        def by_function(name: str, package: str | None = None) -> ModuleType:
            self.note(_absolute(name, package))
            return function(name, package)

        builtins.__import__, importlib.import_module = by_statement, by_function
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> None:
        """Finds nothing, but notes the name, since code may ask for a module without importing it."""
        if path is None:
            self.note(name)

    def find_distributions(self, context: DistributionFinder.Context) -> Iterator[Any]:
        """Finds nothing, but notes the package whose metadata is asked for."""
        if context.name:
            self.note(code.normalized(context.name))
        return iter(())

    def note(self, *names: str, importer: str | None = None) -> None:
        if self._journal is None:
            self._edges.setdefault(importer or _caller(), set()).update(names)
        else:
            os.write(self._journal, "".join(f"{name}\n" for name in names).encode(errors="replace"))

    def count_for_every_job(self, *names: str) -> None:
        """Works out their observations once, since a fork pays for each page of the server's that it touches."""
        self._always |= self._reached(list(names))
        self._always_seen = set(_observed(self._always))

    def start_job(self, journal: Path) -> None:
        """Notes further imports in a file, so that the job's own forks can add to it."""
        self._servers_statements, self._statements = self._statements, set()  # freeing them would touch their pages
        self._file, self._journal = journal, os.open(journal, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def observations(self) -> list[Observation]:
        further = self._reached(self._file.read_text(errors="replace").split())
        return sorted({*self._always_seen, *_observed(further)}, key=lambda seen: (seen.kind, seen.name))

    def _reached(self, pending: list[str]) -> set[str]:
        """Follows imports from some modules, and leaves out those that count for every job."""
        used = set()
        while pending:
            if (name := pending.pop()) not in used and name not in self._always:
                used.add(name)
                pending += [*self._edges.get(name, ()), name.rpartition(".")[0]]
        return used


@functools.cache
def own_modules() -> dict[str, str]:
    """Maps the name of each of qpipe's modules to its file."""
    files = (file for file in code.sources() if file.endswith(".py"))
    return {f"{PACKAGE.name}/{file[:-3]}".removesuffix("/__init__").replace("/", "."): file for file in files}


@functools.cache
def _resources() -> dict[str, list[str]]:
    """Lists the templates and C files under the `__init__.py` of the nearest package, with which they count."""
    found: dict[str, list[str]] = {}
    for file in (file for file in code.sources() if not file.endswith(".py")):
        packages = (str(folder / "__init__.py") for folder in PurePosixPath(file).parents)
        found.setdefault(next(x for x in packages if x in code.sources()), []).append(file)
    return found


def _observed(modules: set[str]) -> Iterator[Observation]:
    tops = {name.partition(".")[0] for name in modules}
    for name in tops - sys.stdlib_module_names - {"", "__main__", PACKAGE.name}:
        yield of_package(name)
    for name in modules & own_modules().keys():  # `sys.modules` lacks what only a fork of the job has imported
        yield from map(of_source, [own_modules()[name], *_resources().get(own_modules()[name], ())])


def _absolute(name: str, package: str | None) -> str:
    try:
        return resolve_name(name, package)
    except ImportError:  # which the import itself is about to raise
        return ""


def _caller() -> str:
    frame: FrameType | None = sys._getframe()
    while frame and str(frame.f_globals.get("__name__")).startswith(_IMPORT_MACHINERY):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")) if frame else ""


IMPORTS = Imports()
