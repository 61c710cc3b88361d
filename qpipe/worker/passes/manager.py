"""Run the fixes of one point of the build, built in or the user's own."""

import importlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, get_args

from torch.fx import GraphModule, Node

from qpipe.errors import UsageError
from qpipe.facts import Repair
from qpipe.fixes import Context, Fix, Point, Repaired
from qpipe.spec.fields import Reference
from qpipe.worker.ir import origins, rewrite
from qpipe.worker.process import usercode

_KEY = ("fixes", "enable")


class _Function(Fix):
    """A plain function of the float graph, which need not say what it changed."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def apply(self, module: GraphModule, context: Context) -> Iterable[Node | Repaired]:
        before = _snapshot(module)
        result = self.function(*(module, context)[: len(inspect.signature(self.function).parameters)])
        if isinstance(result, GraphModule) and result is not module:
            raise UsageError(
                f"{self.function.__name__} returns a new module", hint="change the graph in place", key=_KEY
            )
        if isinstance(result, Iterable) and not isinstance(result, tuple) and (repaired := list(result)):
            return repaired
        after = _snapshot(module)
        return [node for node in before | after if before.get(node) != after.get(node)]


def _snapshot(module: GraphModule) -> dict[Node, object]:
    tensors = {name: hash(tensor.detach().numpy().tobytes()) for name, tensor in module.state_dict().items()}
    return {
        node: (node.target, repr((node.args, node.kwargs)), tensors.get(node.target)) for node in module.graph.nodes
    }


class Fixes:
    def __init__(self, references: list[Reference], context: Context) -> None:
        self.context, self.repairs = context, list[Repair]()
        loaded = [(reference, self._load(reference)) for reference in references]
        self._fixes = [
            (reference, fix) for reference, fix in loaded if not fix.targets or context.traits.intersection(fix.targets)
        ]

    @staticmethod
    def _load(reference: Reference) -> Fix:
        if (reference.module or "").startswith("qpipe."):
            found = getattr(importlib.import_module(reference.module or ""), reference.name or "")
        else:
            found = usercode.load(reference, _KEY)
        if inspect.isfunction(found):
            return _Function(found)
        fix = found() if isinstance(found, type) and issubclass(found, Fix) else found
        if not isinstance(fix, Fix) or fix.point not in get_args(Point):
            hint = (
                f"name a function of the graph, or a qpipe.fixes.Fix whose point is one of {', '.join(get_args(Point))}"
            )
            raise UsageError(f"{reference} is not a fix", hint=hint, key=_KEY)
        return fix

    def each(self, point: Point, module: GraphModule) -> Iterator[tuple[str, bool]]:
        """Apply a point's fixes. After each one that may have changed the graph, yield its name and exactness."""
        for reference, fix in self._fixes:
            if fix.point != point:
                continue
            name, own = (
                getattr(fix, "name", reference.name or ""),
                not type(fix).__module__.startswith("qpipe.worker.passes"),
            )

            def apply(fix: Fix = fix, name: str = name) -> list[Repair]:
                # A fix may erase a node as soon as it has yielded it.
                return [_repair(name, repaired) for repaired in fix.apply(module, self.context) or ()]

            repairs = usercode.traced(reference, apply)() if own else apply()
            self.repairs += repairs
            if (repairs or own) and point != "partitioned":
                module.graph.eliminate_dead_code()
                module.graph.lint()
                if point != "tosa":
                    rewrite.fill_values(module)
                module.recompile()
                yield name, fix.exact

    def apply(self, point: Point, module: GraphModule) -> bool:
        return bool(list(self.each(point, module)))


def _repair(fix: str, repaired: Node | Repaired) -> Repair:
    node, note = (repaired.node, repaired.note) if isinstance(repaired, Repaired) else (repaired, None)
    origin = origins.nearest(node)
    return Repair(fix=fix, node=origin.node if origin else node.name, origin=origin, note=note)
