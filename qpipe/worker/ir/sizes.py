"""Sizes that vary, which are symbols in a graph."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ShapesCollection

from qpipe.facts import Axis


def is_fixed(value: object) -> bool:
    return not isinstance(value, Tensor) or all(bounds(size)[0] == bounds(size)[1] for size in value.shape)


def bounds(size: int | torch.SymInt) -> tuple[int, int | None]:
    """The greatest is None if nothing limits it."""
    if isinstance(size, int):
        return size, size
    found = size.node.shape_env.bound_sympy(size.node.expr)
    return max(int(found.lower), 0) if found.lower.is_Integer else 0, int(
        found.upper
    ) if found.upper.is_Integer else None


def greatest(value: Tensor) -> list[int]:
    return [bounds(size)[1] or 0 for size in value.shape]


def axes(value: Tensor, names: Mapping[str, str] | None = None) -> list[Axis]:
    """Those that vary within bounds. `names` go in the place of symbols."""
    found = []
    for axis, size in enumerate(value.shape):
        least, most = bounds(size)
        if isinstance(size, torch.SymInt) and most is not None and least < most:
            expression = size.node.expr
            renamed = {x: type(x)((names or {}).get(x.name, x.name)) for x in expression.free_symbols}
            found.append(Axis(axis=axis, name=str(expression.xreplace(renamed)), min=least, max=most))
    return found


def for_export(examples: Iterable[Tensor], varying: Iterable[Sequence[Axis]]) -> Any:
    """The `dynamic_shapes` of `torch.export`, for arguments that hold these tensors."""
    shapes, known = ShapesCollection(), dict[str, Any]()
    for example, own in zip(examples, varying, strict=True):
        if own:
            shapes[example] = {x.axis: known.setdefault(x.name, Dim(x.name, min=x.min, max=x.max)) for x in own}
    return shapes if known else None
