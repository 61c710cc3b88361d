"""Every named fix, and the choice of those that a build runs."""

import functools
import graphlib
import threading
from collections.abc import Collection, Iterable
from importlib.metadata import EntryPoint
from pathlib import Path
from typing import get_args

from qpipe import plugins
from qpipe.errors import Key, ToolError, UsageError, listing, suggest
from qpipe.fixes import Point, declarations
from qpipe.fixes.declarations import FixInfo
from qpipe.fixes.order import ORDER, PLUGINS
from qpipe.jobs import Selection
from qpipe.spec.fields import Reference
from qpipe.spec.sections import FixesSpec
from qpipe.spec.validate import UnknownKeyError

_PASSES = Path(__file__).parent.parent / "worker" / "passes"
_READING = threading.Lock()


@functools.cache
def catalog() -> dict[str, FixInfo]:
    """In the order in which they run."""
    added = {fix.name: fix for fix in map(_of_plugin, plugins.declared("fixes"))}
    with _READING:  # or each trial of a sweep would parse them all
        known = _built_in() | added
    order = [name for point, names in ORDER.items() for name in _with_plugins(point, list(names), added)]
    return {name: known[name] for name in order}


@functools.cache
def _built_in() -> dict[str, FixInfo]:
    found = {}
    for file in _PASSES.glob("*/**/[!_]*.py"):
        module = ".".join(file.relative_to(_PASSES).with_suffix("").parts)
        fix = declarations.read(f"qpipe.worker.passes.{module}:{file.stem.title().replace('_', '')}")
        found[fix.name] = fix
    return found


def _of_plugin(entry: EntryPoint) -> FixInfo:
    try:
        fix = declarations.read(f"{entry.module}:{entry.attr}")
    except Exception as error:
        hint = "it must be a subclass of qpipe.fixes.Fix, with a name"
        raise ToolError(f"the plugin {entry.value} does not load: {error}", hint=hint) from error
    if fix.point not in get_args(Point):
        raise ToolError(
            f'the plugin {entry.value} has the point "{fix.point}"', hint=f"choose from: {listing(get_args(Point))}"
        )
    return fix


def _with_plugins(point: str, names: list[str], added: dict[str, FixInfo]) -> list[str]:
    waiting = {name: fix.after for name, fix in added.items() if fix.point == point and name not in names}
    for name in graphlib.TopologicalSorter(waiting).static_order():
        if name in waiting:
            earliest = [names.index(other) + 1 for other in waiting[name] if other in names]
            names.insert(max([names.index(PLUGINS), *earliest]), name)
    return [name for name in names if name != PLUGINS]


def select(wanted: FixesSpec, traits: frozenset[str], quantized: bool, *points: str) -> Selection:
    """The fixes for some points of a build. The user's own come first, and only the worker knows their points."""
    named = [
        fix
        for fix in catalog().values()
        if fix.point in points
        and ((wanted.auto and not fix.searched) or fix.essential or fix.name in wanted.enable)
        and fix.name not in wanted.disable
        and _suits(fix, traits, quantized)
    ]
    references, names = [Reference.parse(fix.reference) for fix in named], {fix.name for fix in named}
    if set(points) & set(get_args(Point)):
        references[:0] = [fix for fix in wanted.enable if isinstance(fix, Reference)]
        names |= wanted.options.keys() - catalog().keys()
    return Selection(references=references, options={name: x for name, x in wanted.options.items() if name in names})


def searchable(wanted: FixesSpec, traits: frozenset[str], quantized: bool) -> list[str]:
    """Those that the spec leaves for a goal to decide."""
    undecided = (fix for fix in catalog().values() if fix.name not in (*wanted.enable, *wanted.disable))
    late = (fix for fix in undecided if list(ORDER).index(fix.point) > list(ORDER).index("final"))
    return [fix.name for fix in late if wanted.auto and fix.searched and _suits(fix, traits, quantized)]


def _suits(fix: FixInfo, traits: frozenset[str], quantized: bool) -> bool:
    return bool(not fix.targets or traits.intersection(fix.targets)) and (quantized or fix.float_builds)


def validate(wanted: FixesSpec) -> None:
    """The names in the spec. The values of options are for the worker, which has their types."""
    named: list[tuple[Key, object]] = [(("enable", index), name) for index, name in enumerate(wanted.enable)]
    named += [(("disable", index), name) for index, name in enumerate(wanted.disable)]
    if all(isinstance(fix, str) for fix in wanted.enable):
        named += [(("options", name), name) for name in wanted.options]
    for key, name in named:
        if isinstance(name, str) and name not in catalog():
            raise UsageError(f'unknown fix "{name}"', hint=suggest(name, catalog()), key=("fixes", *key))
    for name, given in wanted.options.items():
        if name in catalog():
            require_options(name, given, catalog()[name].options)


def require_options(fix: str, given: Iterable[str], known: Collection[str]) -> None:
    for option in given:
        if option not in known:
            hint = suggest(option, known) if known else "it has none"
            raise UnknownKeyError(f'{fix} has no option "{option}"', hint=hint, key=("fixes", "options", fix, option))
