"""Spells out the operators that are a formula of several tensors."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from qpipe.fixes import Context
from qpipe.worker.ir import graphs
from qpipe.worker.ir.decompositions import Decomposition
from qpipe.worker.ir.origins import op_name
from qpipe.worker.passes.lowering import Lowering, lacks
from qpipe.worker.passes.lowerings import _axes

_NONE, _MEAN = 0, 1
"""A loss's `reduction` is one of these, or else a sum."""
_LOWEST_LOGARITHM = -100.0
"""PyTorch's binary cross entropy stops there."""


class CompoundOperator(Lowering):
    """Rewrites `lerp`, `addcmul`, a sum with an `alpha`, a loss and the like as the arithmetic that they stand for.

    No quantizer knows them whole. The losses are those between two real tensors, from `mse_loss` to `kl_div`.
    """

    name = "compound-operator"

    def decomposition(self, node: Node, context: Context) -> Decomposition | None:
        name, given = op_name(node), graphs.arguments(node)
        if name in _SUMS:
            is_compound = given.get("alpha", 1) != 1 or (name == "rsub" and isinstance(given["other"], Node))
            return functools.partial(_weighted_sum, name=name) if is_compound else None
        if name in ("clamp", "clip", "clamp_min", "clamp_max"):
            return _clamp if len(node.all_input_nodes) > 1 else None
        if name in _STEPPED and (name != "div" or given.get("rounding_mode")):
            # By a number it is one table. A step after a rounded quotient is coarse, so a float kernel is preferred.
            is_needed = "where" in context.target.lacks or (context.target.decomposes_floats and lacks(node, context))
            return _STEPPED[name] if is_needed and isinstance(given["other"], Node) else None
        return _BY_NAME.get(name) if lacks(node, context) else None


def _scaled(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def _weighted_sum(x: Tensor, other: Tensor, alpha: float, name: str) -> Any:
    first, second = (other, x) if name == "rsub" else (x, other)
    return first + _scaled(second, alpha) if name == "add" else first - _scaled(second, alpha)


def _clamp(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    x = x if min is None else torch.maximum(x, min)
    return x if max is None else torch.minimum(x, max)


def _rounded_quotient(x: Tensor, other: Tensor, rounding_mode: str = "floor") -> Tensor:
    return (x / other).floor() if rounding_mode == "floor" else (x / other).trunc()


def _rest(x: Tensor, other: Tensor, rounding_mode: str) -> Tensor:
    return x - other * _rounded_quotient(x, other, rounding_mode)


def _lerp(x: Tensor, end: Tensor, weight: Tensor | float) -> Tensor:
    return x + (end - x) * weight


def _log_add_exp(x: Tensor, other: Tensor) -> Tensor:
    return torch.maximum(x, other) + (-(x - other).abs()).exp().log1p()


def _with_product(x: Tensor, product: Tensor, beta: float, alpha: float) -> Any:
    return _scaled(product, alpha) + _scaled(x, beta) if beta else _scaled(product, alpha)


def _outer(x: Tensor, vec2: Tensor) -> Tensor:
    return x.reshape(-1, 1) * vec2.reshape(1, -1)


def _differences(x: Tensor, n: int, dim: int, prepend: Tensor | None, append: Tensor | None) -> Tensor:
    if prepend is not None or append is not None:
        x = torch.cat([part for part in (prepend, x, append) if part is not None], dim)
    for _ in range(n):
        x = _axes.sliced(x, dim, 1, x.shape[dim]) - _axes.sliced(x, dim, 0, x.shape[dim] - 1)
    return x


def _distances(x: Tensor, x2: Tensor, p: float) -> Any:
    return torch.linalg.vector_norm(x.unsqueeze(-2) - x2.unsqueeze(-3), p, [-1])


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    if reduction == _NONE:
        return losses
    return _axes.row_sums(_axes.as_rows(losses, None), 1 / losses.numel() if reduction == _MEAN else 1).reshape([])


def _of_errors(penalty: Callable[..., Tensor]) -> Decomposition:
    """Makes a loss of an elementwise function of the error."""
    return lambda x, target, reduction, **options: _reduced(penalty(x - target, **options), reduction)


def _huber(error: Tensor, delta: float) -> Tensor:
    size = error.abs()
    near = size.clamp(max=delta)
    return near * (size - 0.5 * near)


def _binary_cross_entropy(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int) -> Tensor:
    if_one, if_zero = (-y.log().clamp(min=_LOWEST_LOGARITHM) for y in (x, 1 - x))
    losses = if_zero + target * (if_one - if_zero)
    return _reduced(losses if weight is None else losses * weight, reduction)


def _binary_cross_entropy_with_logits(
    x: Tensor, target: Tensor, weight: Tensor | None, pos_weight: Tensor | None, reduction: int
) -> Tensor:
    losses = functional.softplus(x) - x * target
    if pos_weight is not None:
        losses = losses + target * (pos_weight - 1) * functional.softplus(-x)
    return _reduced(losses if weight is None else losses * weight, reduction)


def _divergence(x: Tensor, target: Tensor, reduction: int, log_target: bool) -> Tensor:
    losses = target.exp() * (target - x) if log_target else torch.xlogy(target, target) - target * x
    return _reduced(losses, reduction)


_SUMS = ("add", "sub", "subtract", "rsub")
_STEPPED: dict[str, Decomposition] = {
    "div": _rounded_quotient,
    "floor_divide": _rounded_quotient,
    "remainder": functools.partial(_rest, rounding_mode="floor"),
    "fmod": functools.partial(_rest, rounding_mode="trunc"),
}
_BY_NAME: dict[str, Decomposition] = {
    "lerp": _lerp,
    "addcmul": lambda x, tensor1, tensor2, value: x + _scaled(tensor1 * tensor2, value),
    "addcdiv": lambda x, tensor1, tensor2, value: x + _scaled(tensor1 / tensor2, value),
    "fmax": lambda x, other: torch.maximum(x, other),
    "fmin": lambda x, other: torch.minimum(x, other),
    "hypot": lambda x, other: (x * x + other * other).sqrt(),
    "logaddexp": _log_add_exp,
    "outer": _outer,
    "addr": lambda x, vec1, vec2, beta, alpha: _with_product(x, _outer(vec1, vec2), beta, alpha),
    "addmv": lambda x, mat, vec, beta, alpha: _with_product(x, mat @ vec, beta, alpha),
    "baddbmm": lambda x, batch1, batch2, beta, alpha: _with_product(x, torch.bmm(batch1, batch2), beta, alpha),
    "diff": _differences,
    "dist": lambda x, other, p: torch.linalg.vector_norm(x - other, p),
    "cdist": _distances,
    "mse_loss": _of_errors(lambda error: error * error),
    "l1_loss": _of_errors(torch.abs),
    "huber_loss": _of_errors(_huber),
    "smooth_l1_loss": _of_errors(lambda error, beta: _huber(error, beta) / beta if beta else error.abs()),
    "soft_margin_loss": lambda x, target, reduction: _reduced(functional.softplus(-(x * target)), reduction),
    "binary_cross_entropy": _binary_cross_entropy,
    "binary_cross_entropy_with_logits": _binary_cross_entropy_with_logits,
    "kl_div": _divergence,
}
