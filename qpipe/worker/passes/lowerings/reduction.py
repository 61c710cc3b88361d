import functools
import math

import torch
from torch import Tensor
from torch.fx import Node

from qpipe.fixes import Context
from qpipe.worker.ir import decompositions, graphs
from qpipe.worker.ir.decompositions import Decomposition, Refused
from qpipe.worker.ir.origins import op_name
from qpipe.worker.passes.lowering import Lowering, lacks
from qpipe.worker.passes.lowerings import _axes
from qpipe.worker.passes.lowerings._axes import Axes

_COMPOSED = ("pairwise_distance", "linalg_norm", "frobenius_norm")


class Reduction(Lowering):
    """Rewrites `sum`, `cumsum`, `var`, `std`, a vector norm or `logsumexp` as linear layers and lookup tables.

    `max` and `min`, over an axis or the whole tensor, become `amax` and `amin`, which work on quantized tensors.
    """

    name = "reduction"

    def decomposition(self, node: Node, context: Context) -> Decomposition | None:
        name, given = op_name(node), graphs.arguments(node)
        if name in ("max", "min") and "other" not in given:
            return functools.partial(_extreme if "dim" not in given else _extreme_and_place, is_max=name == "max")
        if name in ("amax", "amin") and not (isinstance(given["dim"], list) and given["dim"]):
            return functools.partial(_extreme, is_max=name == "amax")  # the runtime crashes on anything but a list
        if name == "cosine_similarity":  # Arm's own decomposition scales by the square of its eps, which no NPU can
            return functools.partial(_cosine, by_dot_product=context.target.has_dot_products)
        if not lacks(node, context) or (name == "mean" and _are_adjacent(given.get("dim"), node)):
            return None  # `pooling` has such a mean
        if name in _COMPOSED:
            return decompositions.Opened(node.target)
        if name in ("var", "std", "var_mean", "std_mean"):
            return functools.partial(_spread, name=name, by_dot_product=context.target.has_dot_products)
        if name in ("linalg_vector_norm", "norm"):
            return functools.partial(_norm, by_dot_product=context.target.has_dot_products)
        return _BY_NAME.get(name)


def _are_adjacent(axes: Axes, node: Node) -> bool:
    along = _axes.listed(graphs.value(graphs.source(node)), axes)
    return not along or along[-1] - along[0] == len(along) - 1


def _extreme(x: Tensor, is_max: bool, dim: Axes = None, keepdim: bool = False) -> Tensor:
    if not x.dim():
        return x
    return (torch.amax if is_max else torch.amin)(x, _axes.listed(x, dim), keepdim)


def _extreme_and_place(x: Tensor, is_max: bool, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    return _extreme(x, is_max, dim, keepdim), (torch.argmax if is_max else torch.argmin)(x, dim, keepdim)


def _sum(x: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    shape = _axes.reduced_shape(x, dim, keepdim)
    return _axes.reshaped(x if math.prod(shape) == x.numel() else _axes.row_sums(_axes.as_rows(x, dim)), shape)


def _mean(x: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    rows = _axes.as_rows(x, dim)
    return _axes.reshaped(_axes.row_sums(rows, 1 / rows.shape[1]), _axes.reduced_shape(x, dim, keepdim))


def _running_sum(x: Tensor, dim: int) -> Tensor:
    return _axes.multiplied(x, dim, _axes.identity(x.shape[dim], x.shape[dim]).cumsum(0))


def _spread(
    x: Tensor,
    name: str,
    by_dot_product: bool,
    dim: Axes = None,
    unbiased: bool = True,
    correction: float | None = None,
    keepdim: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    rows, shape = _axes.as_rows(x, dim), _axes.reduced_shape(x, dim, keepdim)
    if correction is None:
        correction = 1 if unbiased else 0
    mean = _axes.row_sums(rows, 1 / rows.shape[1])
    # Reshaping first leaves the division and the root in one table with whatever follows.
    variance = _axes.reshaped(_axes.row_energies(rows - mean, by_dot_product), shape) / (rows.shape[1] - correction)
    spread = variance.sqrt() if name.startswith("std") else variance
    return (spread, _axes.reshaped(mean, shape)) if name.endswith("mean") else spread


def _norm(
    x: Tensor, by_dot_product: bool, ord: float = 2, p: float | None = None, dim: Axes = None, keepdim: bool = False
) -> Tensor:
    power = ord if p is None else p
    if math.isinf(power):
        return _extreme(x.abs(), power > 0, dim, keepdim)
    if power <= 0:
        raise Refused(f"its order is {power}")
    rows, shape = _axes.as_rows(x, dim), _axes.reduced_shape(x, dim, keepdim)
    if power == 1:
        return _axes.reshaped(_axes.row_sums(rows.abs()), shape)
    if power == 2:
        return _axes.reshaped(_axes.row_energies(rows, by_dot_product), shape).sqrt()
    return _axes.reshaped(_axes.row_sums(rows.abs() ** power), shape) ** (1 / power)


def _cosine(x: Tensor, x2: Tensor, dim: int, eps: float, by_dot_product: bool) -> Tensor:
    shape = torch.broadcast_shapes(x.shape, x2.shape)
    x, x2 = (y if y.shape == shape else y.expand(shape) for y in (x, x2))
    first, second = (
        rows * _axes.row_energies(rows, by_dot_product).clamp(min=eps**2).rsqrt()
        for rows in (_axes.as_rows(x, dim), _axes.as_rows(x2, dim))
    )
    return _axes.reshaped(_axes.row_sums(first * second), _axes.reduced_shape(x, dim, False))


def _log_sum_exp(x: Tensor, dim: Axes, keepdim: bool) -> Tensor:
    rows = _axes.as_rows(x, dim)
    peak = rows.amax([1], True)
    return _axes.reshaped(peak + _axes.row_sums((rows - peak).exp()).log(), _axes.reduced_shape(x, dim, keepdim))


_BY_NAME: dict[str, Decomposition] = {"sum": _sum, "mean": _mean, "cumsum": _running_sum, "logsumexp": _log_sum_exp}
