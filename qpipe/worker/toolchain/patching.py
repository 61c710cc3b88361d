"""Applies a speed-up only to the source that it was written for."""

import functools
import importlib.util
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import version
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from qpipe.cache import keys

TESTED_VERSIONS = {"torch": "2.15.0", "executorch": "1.6.0", "torchao": "0.18.0"}


@dataclass(frozen=True)
class SpeedUp:
    """Calling this applies a patch, unless it is turned off or the source that it replaces has changed."""

    patch: Callable[..., None]
    files: Sequence[str]
    digest: str

    def __call__(self, *arguments: object) -> None:
        if keys.speed_ups_setting() != f"-{self.patch.__name__}" and self.installed_digest() == self.digest:
            self.patch(*arguments)

    def installed_digest(self) -> str:
        """Reads whole files, which needs no import and also covers the helpers of the replaced code."""
        return keys.digest(list(map(_source, self.files)))[:12]


SPEED_UPS: dict[str, SpeedUp] = {}


def replaces(*files: str, digest: str) -> Callable[[Callable[..., None]], SpeedUp]:
    """Declares a speed-up, with the files whose code it replaces. Review it before giving it a new digest."""
    return lambda patch: SPEED_UPS.setdefault(patch.__name__, SpeedUp(patch, files, digest))


@functools.cache
def is_enabled() -> bool:
    is_tested = all(version(package).partition("+")[0] == wanted for package, wanted in TESTED_VERSIONS.items())
    return is_tested and keys.speed_ups_setting() != "0"


def _source(file: str) -> list[str]:
    package, _, rest = file.partition("/")
    spec: Any = importlib.util.find_spec(package)
    paths = (Path(folder, rest) for folder in spec.submodule_search_locations)
    return [path.read_text("utf-8") for path in paths if path.is_file()][:1]


def after_import(name: str, patch: Callable[[Any], None]) -> None:
    """Patches a module as soon as something imports it, or now if it is loaded."""

    def find_spec(wanted: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if wanted != name:
            return None
        spec: Any = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            patch(module)

        spec.loader.exec_module = execute_and_patch
        return spec  # type: ignore[no-any-return]

    if name in sys.modules:
        patch(sys.modules[name])
    else:
        sys.meta_path.insert(0, SimpleNamespace(find_spec=find_spec))


def altered(module: ModuleType, **replacements: object) -> SimpleNamespace:
    """Copies a module with some names replaced, so that one of its users can be patched and the others left alone."""
    return SimpleNamespace(**vars(module) | replacements)
