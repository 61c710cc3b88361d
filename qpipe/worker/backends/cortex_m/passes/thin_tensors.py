"""Pads the tensors that are so thin that the backend mistakes them for channels-last."""

from collections.abc import Iterator
from typing import Any

from executorch.exir.dialects._ops import ops
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn import functional

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import graphs
from qpipe.worker.ir.decompositions import Decomposition
from qpipe.worker.ir.rewrite import Builder
from qpipe.worker.passes.lowering import Lowering


class PoolPadding(Lowering):
    """Pads an image of one row before it is averaged, as `AvgPool1d` with padding needs.

    The Cortex-M backend adds such a pad itself, but takes a tensor of one row for channels-last. It then pads other
    axes, and fails or gives a result of the wrong shape.
    """

    name = "pool-padding"
    targets = ("cortex-m",)
    after = ("pooling", "batch-pooling")  # they make pools

    def decomposition(self, node: Node, context: Context) -> Decomposition | None:
        if not graphs.is_call(node, "avg_pool2d"):
            return None
        given, (channels, height, width) = graphs.arguments(node), graphs.shape(graphs.source(node))[-3:]
        is_thin = height == 1 or channels == width == 1
        return _padded if is_thin and given["count_include_pad"] and any(given["padding"]) else None


def _padded(x: Tensor, kernel_size: Any, stride: Any, padding: list[int]) -> Tensor:
    rows, columns = graphs.per_axis(padding, 2)
    return functional.avg_pool2d(functional.pad(x, (columns, columns, rows, rows)), kernel_size, stride or kernel_size)


class ThinPadding(Fix):
    """Pads a tensor of one channel or one pixel as a three-dimensional tensor.

    Such a tensor is the same bytes in either memory order, and the kernel takes it for channels-last. Once it has been
    padded to more channels or pixels the orders differ, and the next kernel reads the wrong one. Otherwise a portable
    kernel may refuse the result for its order. Three dimensions have one order only.
    """

    name = "thin-padding"
    point = "edge"
    targets = ("cortex-m",)
    satisfies = "layout"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        for node in filter(_is_misread, graphs.calls(module, "pad")):
            yield node
            padded, before, after, value = graphs.arguments(node).values()
            build, view = Builder(node), ops.edge.aten.view_copy.default
            (batch, channels, height, width), result = graphs.shape(padded), graphs.shape(node)
            # The kernel lists its amounts in memory order.
            outer = [[0, x[0], x[3], 0] for x in (before, after)], [batch, channels, height * width]
            inner = [[0, 0, x[1], x[2]] for x in (before, after)], [result[0] * result[1], height, width]
            for amounts, shape in outer, inner:
                if any(map(any, amounts)):
                    padded = build(node.target, build(view, padded, shape), *amounts, value)
            build.replace(build(view, padded, result))


def _is_misread(pad: Node) -> bool:
    result = graphs.value(pad)
    return bool(graphs.value(graphs.source(pad)).is_contiguous() and result.dim_order() != tuple(range(result.dim())))
