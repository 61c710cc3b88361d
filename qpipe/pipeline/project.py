"""Loads and validates a spec, configures its checks, and keeps the positions of its text."""

import functools
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from qpipe import checks
from qpipe.checks import Check
from qpipe.checks.budget import Budget
from qpipe.errors import QpipeError, UsageError, suggest
from qpipe.fixes import catalog
from qpipe.spec import merging
from qpipe.spec.sections import Spec
from qpipe.spec.tree import Node
from qpipe.spec.validate import UnknownKeyError, validate

C = TypeVar("C", bound=Check)


@dataclass(frozen=True)
class Project:
    path: Path
    tree: Node
    spec: Spec
    checks: list[Check]
    settings: tuple[str, ...] = ()
    """These are the arguments of `--set`."""

    def check(self, kind: type[C]) -> C:
        return next(check for check in self.checks if isinstance(check, kind))

    def locate(self, error: QpipeError) -> None:
        """Points an error that names a key at the text of that key."""
        if error.key and not error.location:
            error.location = self.tree.nearest(error.key).location


def absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (resolve() would follow links)


def load(path: str | os.PathLike[str], settings: Iterable[str] = ()) -> Project:
    file, settings = absolute(path), tuple(settings)
    return replace(from_tree(file, merging.apply_settings(merging.load(file), settings)), settings=settings)


def from_tree(path: Path, tree: Node) -> Project:
    if tree.child("axes") and tree.child("base"):
        raise UsageError("this is a sweep spec", hint="run it with `qpipe sweep`", location=tree.location)
    if (name := tree.child("name")) is None or name.value is None:
        tree = tree.holding(tree.value | {"name": path.stem})
    spec = validate(Spec, tree)
    try:
        catalog.validate(spec.fixes)
    except UsageError as error:
        error.location = tree.nearest(error.key or ()).location
        raise
    loaded = Project(path, tree, spec, configure_checks(tree))
    if loaded.check(Budget).latency and not spec.target.clock:
        where = tree.nearest(("checks", "budget", "latency")).location
        raise UsageError(
            "a budget for latency needs the clock", hint="add it to target, as clock: 80MHz", location=where
        )
    return loaded


def configure_checks(tree: Node) -> list[Check]:
    known = checks.registry()
    given = dict((tree.child("checks") or tree.holding({})).items())
    for name, node in given.items():
        if name not in known:
            raise UnknownKeyError(f'unknown check "{name}"', hint=suggest(name, known), location=node.key_location)
    return [
        validate(check, given[name], ("checks", name)) if name in given and given[name].value else _by_default(check)
        for name, check in known.items()
    ]


@functools.cache
def _by_default(check: type[Check]) -> Check:
    return check()
