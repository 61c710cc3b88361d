"""Writes the index of each folder of passes, from which the driver knows them without importing torch."""

import ast
import importlib
import inspect
import itertools
import pkgutil
from pathlib import Path

from qpipe.fixes import Pass
from qpipe.fixes.catalog import INDEX
from qpipe.fixes.declarations import Declaration, Option

ROOT = Path(__file__).parent.parent


def files():
    folders = [ROOT / "qpipe/worker/passes", *sorted(ROOT.glob("qpipe/worker/backends/*/passes"))]
    return {f"{x.relative_to(ROOT)}/{INDEX}": _index(".".join(x.relative_to(ROOT).parts)) for x in folders}


def _index(name):
    package = importlib.import_module(name)
    modules = (importlib.import_module(x.name) for x in pkgutil.walk_packages(package.__path__, f"{name}."))
    classes = (
        x for module in modules for x in vars(module).values() if getattr(x, "__module__", "") == module.__name__
    )
    found = {x.name: x for x in classes if inspect.isclass(x) and issubclass(x, Pass) and "name" in vars(x)}
    assert sorted(found) == sorted(package.ORDER), f"the ORDER of {name} has to list each of its passes"
    return "".join(f"{_declaration(found[x]).model_dump_json(exclude_defaults=True)}\n" for x in package.ORDER)


def _declaration(declaring):
    """Python keeps neither an attribute's docstring nor the spelling of its value, so those come from the source."""
    declared = Declaration.of(declaring, f"{declaring.__module__}:{declaring.__name__}")
    options = dict(declared.options)
    for line, following in itertools.pairwise(ast.parse(inspect.getsource(declaring)).body[0].body):
        if isinstance(line, ast.AnnAssign) and line.target.id in options:
            options[line.target.id] = Option(
                default=ast.unparse(line.value), doc=" ".join(following.value.value.split())
            )
    return declared.model_copy(update={"options": options})
