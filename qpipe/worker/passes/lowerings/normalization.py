import functools

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from qpipe.fixes import Context
from qpipe.worker.ir import decompositions
from qpipe.worker.ir.decompositions import Decomposition, Refused
from qpipe.worker.ir.origins import op_name
from qpipe.worker.passes.lowering import Lowering, lacks
from qpipe.worker.passes.lowerings import _axes


class Normalization(Lowering):
    """Rewrites a layer, RMS, group or instance norm as sums, a lookup table and a multiplication.

    The sums are linear layers, `1 / sqrt(variance + eps)` is one table, and the gain and the offset are a depthwise
    convolution. The variance has one range for all tokens, so one that is far quieter than the rest loses precision.
    """

    name = "normalization"

    def decomposition(self, node: Node, context: Context) -> Decomposition | None:
        # Arm's own layer norm finds the mean twice, and rounds the gains of all channels to one scale.
        is_wanted = lacks(node, context) or (op_name(node) == "layer_norm" and not context.stays_float(node))
        if (decomposition := _BY_NAME.get(op_name(node))) and is_wanted:
            return functools.partial(decomposition, by_dot_product=context.target.has_dot_products)
        return None


def _to_unit_power(rows: Tensor, eps: float | Tensor, by_dot_product: bool) -> Tensor:
    return rows * torch.rsqrt(_axes.row_energies(rows, by_dot_product) / rows.shape[1] + eps)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """Applies a gain and an offset along the second axis."""
    given = [part for part in (weight, bias) if part is not None]
    if not all(map(decompositions.is_constant, given)):
        shape = [-1, *[1] * (x.dim() - 2)]
        x = x if weight is None else x * weight.reshape(shape)
        return x if bias is None else x + bias.reshape(shape)
    gain = torch.ones(x.shape[1]) if weight is None else weight
    if (gain == 1).all() and (bias is None or not bias.any()):
        return x
    offset = None if bias is None else bias.flatten()
    if x.dim() > 2:
        return _axes.by_channel(x, gain, offset)
    # One image with a pixel for each row, which channels-last kernels read as it lies.
    image = x.reshape(1, 1, *x.shape).permute(0, 3, 1, 2)
    return _axes.by_channel(image, gain, offset).permute(0, 2, 3, 1).reshape(x.shape)


def layer_norm(
    x: Tensor,
    normalized_shape: list[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | Tensor,
    by_dot_product: bool,
) -> Tensor:
    rows = _axes.centred(_axes.as_rows(x, range(-len(normalized_shape), 0)))
    return _axes.reshaped(_affine(_to_unit_power(rows, eps, by_dot_product), weight, bias), x.shape)


def rms_norm(
    x: Tensor, normalized_shape: list[int], weight: Tensor | None, eps: float | Tensor | None, by_dot_product: bool
) -> Tensor:
    rows = _axes.as_rows(x, range(-len(normalized_shape), 0))
    rows = _to_unit_power(rows, torch.finfo(x.dtype).eps if eps is None else eps, by_dot_product)
    return _axes.reshaped(_affine(rows, weight, None), x.shape)


def _group_norm(
    x: Tensor, num_groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, by_dot_product: bool
) -> Tensor:
    rows = _axes.centred(x.reshape(len(x) * num_groups, -1))
    return _affine(_to_unit_power(rows, eps, by_dot_product).reshape(x.shape), weight, bias)


def _instance_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    eps: float,
    by_dot_product: bool,
) -> Tensor:
    if not use_input_stats:
        return functional.batch_norm(x, running_mean, running_var, weight, bias, eps=eps)
    if running_mean is not None:
        raise Refused("it updates its running statistics")
    return _group_norm(x, x.shape[1], weight, bias, eps, by_dot_product)


_BY_NAME: dict[str, Decomposition] = {
    "layer_norm": layer_norm,
    "rms_norm": rms_norm,
    "group_norm": _group_norm,
    "instance_norm": _instance_norm,
}
