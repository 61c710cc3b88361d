"""Turns the fixes that a job names into objects with their options set."""

import copy
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, get_args, get_type_hints

from pydantic import TypeAdapter, ValidationError
from torch.fx import GraphModule, Node

from qpipe.errors import UsageError, suggest
from qpipe.fixes import Context, Fix, Pass, Point, catalog, declarations
from qpipe.jobs import Selection
from qpipe.spec.fields import Reference
from qpipe.worker.process import usercode

_KEY = ("fixes", "enable")


@dataclass(frozen=True)
class LoadedPass:
    name: str
    fix: Pass[Any]
    source: Reference | None = None
    """Only a pass that is not built in has this."""


class FunctionFix(Fix):
    """Makes a pass of a plain function of the graph."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def apply(self, module: GraphModule, context: Context) -> Iterable[Node]:
        result = self.function(*(module, context)[: len(inspect.signature(self.function).parameters)])
        if isinstance(result, GraphModule) and result is not module:
            raise UsageError(
                f"{self.function.__name__} returns a new module", hint="change the graph in place", key=_KEY
            )
        return result if isinstance(result, Iterable) and not isinstance(result, tuple) else ()


def load(selection: Selection) -> list[LoadedPass]:
    passes = [_load(reference, selection.options) for reference in selection.references]
    names = [x.name for x in passes]
    for name in selection.options:
        if name not in names:
            hint = suggest(name, {*names, *catalog.catalog()})
            raise UsageError(f'unknown fix "{name}"', hint=hint, key=("fixes", "options", name))
    return passes


def _load(reference: Reference, options: Mapping[str, Mapping[str, Any]]) -> LoadedPass:
    if (reference.module or "").startswith("qpipe."):
        fix, source = pkgutil.resolve_name(str(reference))(), None
    else:
        with usercode.running(reference):
            fix, source = _foreign(reference), reference
    name = getattr(fix, "name", reference.name or "")
    return LoadedPass(name, _configured(fix, name, options[name]) if name in options else fix, source)


def _foreign(reference: Reference) -> Fix:
    found = usercode.load(reference, _KEY)
    if inspect.isfunction(found):
        return FunctionFix(found)
    fix = found() if isinstance(found, type) and issubclass(found, Fix) else found
    if not isinstance(fix, Fix) or fix.point not in get_args(Point):
        hint = f"name a function of the graph, or a qpipe.fixes.Fix whose point is one of {', '.join(get_args(Point))}"
        raise UsageError(f"{reference} is not a fix", hint=hint, key=_KEY)
    return fix


def _configured(fix: Pass[Any], name: str, given: Mapping[str, Any]) -> Pass[Any]:
    catalog.require_options(name, given, declarations.option_names(type(fix)))
    hints, fix = get_type_hints(type(fix), include_extras=True), copy.copy(fix)
    for option, value in given.items():
        adapter = TypeAdapter[Any](hints[option])
        try:
            object.__setattr__(fix, option, adapter.validate_python(value))  # it may be a frozen dataclass
        except ValidationError as error:
            problem = error.errors()[0]["msg"].removeprefix("Input ")
            raise UsageError(
                f"the option {option} of {name} {problem}", key=("fixes", "options", name, option)
            ) from None
    return fix
