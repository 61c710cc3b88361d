"""What the fixes declare. The driver reads it from their source, because importing them would import torch."""

import ast
import functools
import graphlib
import importlib.util
from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path

from qpipe import plugins
from qpipe.errors import ToolError
from qpipe.fixes import Fix
from qpipe.spec.fields import Reference
from qpipe.spec.sections import FixesSpec

_BUILT_IN = Path(__file__).parent.parent / "worker" / "passes"


@dataclass(frozen=True)
class FixInfo:
    reference: str
    doc: str
    name: str
    point: str = Fix.point
    targets: tuple[str, ...] = Fix.targets
    satisfies: str | None = Fix.satisfies
    exact: bool = Fix.exact
    float_builds: bool = Fix.float_builds
    after: tuple[str, ...] = Fix.after


def _declared(source: Path, module: str) -> Iterable[FixInfo]:
    known = {field.name for field in fields(FixInfo)}
    for definition in ast.parse(source.read_bytes()).body:
        if isinstance(definition, ast.ClassDef) and any(ast.unparse(base).endswith("Fix") for base in definition.bases):
            declared = {
                ast.unparse(line.targets[0]): ast.literal_eval(line.value)
                for line in definition.body
                if isinstance(line, ast.Assign) and ast.unparse(line.targets[0]) in known
            }
            yield FixInfo(f"{module}:{definition.name}", ast.get_docstring(definition) or "", **declared)


@functools.cache
def catalog() -> dict[str, FixInfo]:
    """Every named fix, in the order in which they run."""
    files = sorted(_BUILT_IN.glob("*/**/*.py"), key=lambda file: file.name)
    modules = {file: ".".join(file.relative_to(_BUILT_IN.parents[2]).with_suffix("").parts) for file in files}
    found = [fix for file, module in modules.items() for fix in _declared(file, module)]
    for point in plugins.declared("fixes"):
        try:
            module = importlib.util.find_spec(point.module)
            declared = _declared(Path(module.origin or "" if module else ""), point.module)
            found.append(next(fix for fix in declared if fix.reference == point.value))
        except (ImportError, OSError, SyntaxError, StopIteration, TypeError, ValueError) as error:
            hint = "it must be a subclass of qpipe.fixes.Fix whose name and other declarations are literals"
            raise ToolError(f"the plugin {point.value} does not load", hint=hint) from error
    by_name = {fix.name: fix for fix in found}
    order = graphlib.TopologicalSorter({fix.name: fix.after for fix in found}).static_order()
    return {name: by_name[name] for name in order if name in by_name}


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
