"""Pools of more than one picture."""

from typing import Any

from torch.fx import Node

from qpipe.fixes import Context
from qpipe.worker.ir import graphs
from qpipe.worker.ir.decompositions import Decomposition
from qpipe.worker.passes.lowering import Lowering


class BatchPooling(Lowering):
    """Pools a batch of pictures, or one without a batch axis, as a single picture with all their channels.

    The Ethos-U55 and U65 average only one picture at a time, and no integer kernel takes three axes.
    """

    name = "batch-pooling"

    def decomposition(self, node: Node, context: Context) -> Decomposition | None:
        if not graphs.is_call(node, "avg_pool2d", "adaptive_avg_pool2d", "max_pool2d"):
            return None
        shape = graphs.shape(node)
        if len(shape) == 4 and (shape[0] == 1 or context.target.takes_batches):
            return None
        pool: Any = node.target
        return lambda x, **options: pool(x.reshape(1, -1, *x.shape[-2:]), **options).reshape(shape)
