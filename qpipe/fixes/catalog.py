"""Lists every named pass in the order of running, and selects those that a build runs."""

import functools
import graphlib
from collections.abc import Collection, Iterable
from importlib.metadata import EntryPoint
from pathlib import Path
from typing import get_args

from qpipe import plugins
from qpipe.errors import Key, ToolError, UsageError, listing, suggest
from qpipe.fixes import Fix, Point
from qpipe.fixes.declarations import Declaration, suits
from qpipe.jobs import Profile, Selection
from qpipe.spec.fields import Reference
from qpipe.spec.sections import FixesSpec, Spec
from qpipe.spec.validate import UnknownKeyError

POINTS = (
    *("float", "prepared", "calibrated", "converted", "final"),
    *("coded", "edge", "partitioned", "tosa", "compiled", "vela", "program"),
)
INDEX = "index.jsonl"
"""`make generate` writes the declarations of each folder of passes into this file."""
PLUGINS = "*"
"""In `before` and `after`, this stands for the place where the passes of backends and plugins run by default."""
_WORKER = Path(__file__).parent.parent / "worker"


@functools.cache
def catalog() -> dict[str, Declaration]:
    general = _read(_WORKER / "passes" / INDEX)
    of_backends = [x for index in sorted(_WORKER.glob(f"backends/*/passes/{INDEX}")) for x in _read(index)]
    of_plugins = {x.name: x for x in map(_of_plugin, plugins.declared("fixes"))}
    needs = graphlib.TopologicalSorter({name: x.after for name, x in of_plugins.items()})
    added = [*of_backends, *(of_plugins[name] for name in needs.static_order() if name in of_plugins)]
    known = {x.name: x for x in (*general, *added)}
    return {name: known[name] for point in POINTS for name in _order(point, general, added) if name != PLUGINS}


def _read(index: Path) -> list[Declaration]:
    return list(map(Declaration.model_validate_json, index.read_bytes().splitlines()))


def _of_plugin(entry: EntryPoint) -> Declaration:
    try:
        if not issubclass(declaring := entry.load(), Fix):
            raise TypeError(f"{declaring.__name__} is not a Fix")
        fix = Declaration.of(declaring, f"{entry.module}:{entry.attr}")
    except Exception as error:
        hint = "it must be a subclass of qpipe.fixes.Fix, with a name"
        raise ToolError(f"the plugin {entry.value} does not load: {error}", hint=hint) from error
    if fix.point not in get_args(Point):
        hint = f"choose from: {listing(get_args(Point))}"
        raise ToolError(f'the plugin {entry.value} has the point "{fix.point}"', hint=hint)
    return fix


def _order(point: str, general: list[Declaration], added: list[Declaration]) -> list[str]:
    """Inserts each added pass among the general ones, as near to `PLUGINS` as its `before` and `after` allow."""
    own = [x for x in general if x.point == point]
    names = [x.name for x in own]
    names.insert(next((at for at, x in enumerate(own) if PLUGINS in x.after), len(own)), PLUGINS)
    for x in added:
        if x.point == point and x.name not in names:
            earliest = max((names.index(name) + 1 for name in x.after if name in names), default=0)
            latest = min((names.index(name) for name in x.before if name in names), default=names.index(PLUGINS))
            names.insert(max(earliest, latest), x.name)
    return names


def available(spec: Spec, target: Profile, points: Collection[str]) -> list[Declaration]:
    """Lists the passes at some points that suit a build, whether or not its spec enables them."""
    found = (x for x in catalog().values() if x.point in points and suits(x, target.traits, target.capabilities))
    return [x for x in found if spec.quantization or x.float_builds or _lowers_floats(x, target)]


def _lowers_floats(fix: Declaration, target: Profile) -> bool:
    return target.capabilities.decomposes_floats and (fix.kind, fix.point) == ("lowering", "float")


def select(spec: Spec, target: Profile, *points: str) -> Selection:
    """Selects the passes for some points. The user's own come first, and only the worker knows their points."""
    wanted = spec.fixes
    named = [
        fix
        for fix in available(spec, target, points)
        if ((wanted.auto and not fix.searched) or fix.essential or fix.name in wanted.enable)
        and fix.name not in wanted.disable
    ]
    references, names = [Reference.parse(fix.reference) for fix in named], {fix.name for fix in named}
    if set(points) & set(get_args(Point)):
        references[:0] = [fix for fix in wanted.enable if isinstance(fix, Reference)]
        names |= wanted.options.keys() - catalog().keys()
    return Selection(references=references, options={name: x for name, x in wanted.options.items() if name in names})


def undecided(spec: Spec, target: Profile) -> list[Declaration]:
    """Lists the passes that a goal may turn on or off. They all run after the graph has been measured."""
    late = available(spec, target, POINTS[POINTS.index("final") + 1 :]) if spec.fixes.auto else []
    return [fix for fix in late if fix.name not in (*spec.fixes.enable, *spec.fixes.disable)]


def validate(wanted: FixesSpec) -> None:
    """Refuses unknown fixes and options. The worker checks the values of options, since it has their types."""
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
