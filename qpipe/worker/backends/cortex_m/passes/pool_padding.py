"""The padding of an average over a single row."""

from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from qpipe.fixes import Context
from qpipe.worker.ir import graphs
from qpipe.worker.ir.decompositions import Decomposition
from qpipe.worker.passes.lowering import Lowering


class PoolPadding(Lowering):
    """Pads a picture of one row before it is averaged, as `AvgPool1d` with padding needs.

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
