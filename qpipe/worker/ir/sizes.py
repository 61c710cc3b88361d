"""Handles the sizes that vary, which are symbols in a graph."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ShapesCollection

from qpipe.facts import Axis


def is_fixed(value: object) -> bool:
    return not isinstance(value, Tensor) or all(bounds(size)[0] == bounds(size)[1] for size in value.shape)


def bounds(size: int | torch.SymInt) -> tuple[int, int | None]:
    """Gives the least and the greatest size. The greatest is None if nothing limits it."""
    if isinstance(size, int):
        return size, size
    symbolic: Any = size.node
    found = symbolic.shape_env.bound_sympy(symbolic.expr)
    least = max(int(found.lower), 0) if found.lower.is_Integer else 0
    return least, int(found.upper) if found.upper.is_Integer else None


def greatest(value: Tensor) -> list[int]:
    return [bounds(size)[1] or 0 for size in value.shape]


def axes(value: Tensor) -> list[Axis]:
    """Lists the axes that vary, by their symbols. Tracing takes no size for 1, so the true least may be lower."""
    found = ((axis, size, *bounds(size)) for axis, size in enumerate(value.shape))
    return [
        Axis(axis=at, name=str(size), min=least, max=most) for at, size, least, most in found if most and least < most
    ]


def in_terms_of(inputs: Mapping[str, Axis], value: Tensor) -> list[Axis]:
    """Lists the axes of a result that follow from those of the inputs, which are given by their symbols."""
    found = []
    for axis in axes(value):
        size: Any = value.shape[axis.axis]
        given = {symbol: inputs.get(symbol.name) for symbol in size.node.expr.free_symbols}
        if all(given.values()):
            name = str(size.node.expr.xreplace({symbol: type(symbol)(x.name) for symbol, x in given.items() if x}))
            least = int(size.node.expr.subs({symbol: x.min for symbol, x in given.items() if x}))
            found.append(axis.model_copy(update={"name": name, "min": min(least, axis.min)}))
    return found


def for_export(examples: Iterable[Tensor], varying: Iterable[Sequence[Axis]]) -> Any:
    """Gives the `dynamic_shapes` of `torch.export`, for arguments that hold these tensors."""
    shapes, known = ShapesCollection(), dict[str, Any]()
    for example, own in zip(examples, varying, strict=True):
        if own:
            shapes[example] = {x.axis: known.setdefault(x.name, Dim(x.name, min=x.min, max=x.max)) for x in own}
    return shapes if known else None
