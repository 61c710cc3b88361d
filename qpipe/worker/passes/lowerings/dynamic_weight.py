import functools
import math
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn import functional

from qpipe.fixes import Context, Declined, Repaired
from qpipe.worker.ir import decompositions, graphs
from qpipe.worker.ir.decompositions import Decomposition
from qpipe.worker.passes.lowering import Lowering
from qpipe.worker.passes.lowerings import _axes

_LAYERS = ("linear", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d")


class DynamicWeight(Lowering):
    """Rewrites a convolution or a linear layer whose weights or bias depend on the input, as a product and a sum.

    A Siamese tracker correlates two feature maps like that, and a hypernetwork makes its own filters. The kernels take
    only constant weights. A convolution's windows are first copied into a matrix, which takes RAM for each tap.
    """

    name = "dynamic-weight"
    requires = ("integer-kernels",)
    float_builds = True
    before = ("matrix-product",)

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node | Repaired | Declined]:
        fixed = graphs.constants(module)
        if any(_is_dynamic(node, fixed) for node in graphs.calls(module, *_LAYERS)):
            yield from super().apply(module, context)

    def decomposition(self, node: Node, context: Context) -> Decomposition | None:
        assert node.graph.owning_module
        if not (graphs.is_call(node, *_LAYERS) and _is_dynamic(node, graphs.constants(node.graph.owning_module))):
            return None
        return functools.partial(_layer, operator=node.target)


def _is_dynamic(layer: Node, fixed: Container[Node]) -> bool:
    given = graphs.arguments(layer)
    return any(x and x not in fixed for x in (given["weight"], given["bias"]))


def _layer(x: Tensor, operator: Any, weight: Tensor, bias: Tensor | None, **geometry: Any) -> Tensor:
    result: Tensor
    if decompositions.is_constant(weight):
        result = operator(x, weight, **geometry)
    else:
        result = _convolution(x, weight, **geometry) if geometry else _linear(x, weight)
    if bias is None:
        return result
    return result + (bias.reshape(-1, *[1] * (weight.dim() - 2)) if geometry else bias)


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    rows, columns = (y.reshape(1, -1, x.shape[-1]) for y in (x, weight))
    return torch.bmm(rows, _axes.moved(columns, 1, 2)).reshape((*x.shape[:-1], *weight.shape[:-1]))


def _convolution(x: Tensor, weight: Tensor, groups: int, **geometry: Any) -> Tensor:
    kernel, sizes = weight.shape[2:], list(x.shape[2 - weight.dim() :])
    batch, windows = x.shape[: 1 - weight.dim()], x
    for axis, taps in enumerate(kernel):
        along: dict[str, Any] = {
            key: x if isinstance(x, str) else graphs.per_axis(x, len(kernel))[axis] for key, x in geometry.items()
        }
        lines = windows.reshape(-1, math.prod(sizes[:axis]), sizes[axis], math.prod(sizes[axis + 1 :]))
        parts = (_transposed_taps if "output_padding" in along else _taps)(lines, taps, **along)
        windows, sizes[axis] = torch.cat(parts, 1) if taps > 1 else parts[0], parts[0].shape[2]
    if "output_padding" in geometry:  # its weights are by input channel
        weight = _axes.permuted(weight.reshape(groups, -1, weight.shape[1], kernel.numel()), [0, 2, 1, 3])
    count, places = batch.numel(), math.prod(sizes)
    columns = _axes.moved(windows.reshape(count, -1, places), 0, 1).reshape(groups, -1, count * places)
    products = torch.bmm(weight.reshape(groups, -1, columns.shape[1]), columns)
    return _axes.moved(products.reshape(-1, count, places), 1, 0).reshape(*batch, -1, *sizes)


def _taps(lines: Tensor, count: int, stride: int, padding: int | str, dilation: int) -> list[Tensor]:
    total = 2 * padding if isinstance(padding, int) else dilation * (count - 1) if padding == "same" else 0
    return _axes.taps(_padded(lines, total // 2, total - total // 2), 2, count, stride, dilation)


def _transposed_taps(
    lines: Tensor, count: int, stride: int, padding: int, output_padding: int, dilation: int
) -> list[Tensor]:
    """They are those of an ordinary convolution, in reverse, once there are zeros between the elements."""
    planes, rows, _, depth = lines.shape
    if stride > 1:
        lines = _padded(lines.reshape(planes * rows, -1, 1, depth), 0, stride - 1).reshape(planes, rows, -1, depth)
    margin = dilation * (count - 1) - padding
    return _axes.taps(_padded(lines, margin, margin + output_padding - stride + 1), 2, count, 1, dilation)[::-1]


def _padded(lines: Tensor, before: int, after: int) -> Tensor:
    if not (before or after):
        return lines
    planes, rows, size, depth = lines.shape
    return functional.pad(lines.reshape(-1, size, depth), (0, 0, before, after)).reshape(planes, rows, -1, depth)
