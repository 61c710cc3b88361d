"""Every named fix, and the choice of those that a build runs."""

import functools
import graphlib
from importlib.metadata import EntryPoint
from pathlib import Path
from typing import get_args

from qpipe import plugins
from qpipe.errors import ToolError, listing
from qpipe.fixes import Point, declarations
from qpipe.fixes.declarations import FixInfo
from qpipe.fixes.order import ORDER, PLUGINS
from qpipe.spec.fields import Reference
from qpipe.spec.sections import FixesSpec

_PASSES = Path(__file__).parent.parent / "worker" / "passes"


@functools.cache
def catalog() -> dict[str, FixInfo]:
    """In the order in which they run."""
    added = {fix.name: fix for fix in map(_of_plugin, plugins.declared("fixes"))}
    known = _built_in() | added
    order = [name for point, names in ORDER.items() for name in _with_plugins(point, list(names), added)]
    return {name: known[name] for name in order}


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


def select(wanted: FixesSpec, traits: frozenset[str], quantized: bool, points: tuple[str, ...]) -> list[Reference]:
    """The fixes for some points of a build. The user's own come first, and only the worker knows their points."""
    return [fix for fix in wanted.enable if isinstance(fix, Reference)] + named(wanted, traits, quantized, points)


def named(wanted: FixesSpec, traits: frozenset[str], quantized: bool, points: tuple[str, ...]) -> list[Reference]:
    """Those of the catalog alone."""
    return [
        Reference.parse(fix.reference)
        for fix in catalog().values()
        if fix.point in points
        and (wanted.auto or fix.name in wanted.enable)
        and fix.name not in wanted.disable
        and (not fix.targets or traits.intersection(fix.targets))
        and (quantized or fix.float_builds)
    ]
