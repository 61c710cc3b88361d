import math

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from qpipe.fixes import Context
from qpipe.worker.ir import graphs
from qpipe.worker.ir.decompositions import Decomposition, Refused
from qpipe.worker.passes.lowering import Lowering
from qpipe.worker.passes.lowerings import _axes

_HIGHEST_KERNEL = 64


class WideMean(Lowering):
    """Takes the 16-bit mean of each channel of a picture with depthwise convolutions, one axis at a time.

    ExecuTorch lowers such a mean, as in a squeeze-and-excite block, to transposes and 32-bit sums. Those take several
    times as long.
    """

    name = "wide-mean"
    kind = "refinement"
    targets = ("ethos-u",)
    satisfies = "budget"
    after = ("equalization",)
    before = ("pool-range",)

    def decomposition(self, node: Node, context: Context) -> Decomposition | None:
        if not graphs.is_call(node, "mean") or getattr(context.choice(node), "scheme", None) != "a16w8":
            return None
        shape, axes = graphs.shape(graphs.source(node)), graphs.arguments(node).get("dim") or ()
        if len(shape) != 4 or shape[0] != 1 or sorted(axis % 4 for axis in axes) != [2, 3]:
            return None

        def by_axis(x: Tensor) -> Tensor:
            while (left := math.prod(x.shape[2:])) > 1:
                if max(x.shape[2:]) > _HIGHEST_KERNEL:
                    x = x.reshape(*x.shape[:2], _largest_factor(left), -1)
                window = (x.shape[2], 1) if x.shape[2] > 1 else (1, x.shape[3])
                x = functional.conv2d(x, torch.full((x.shape[1], 1, *window), 1 / max(window)), groups=x.shape[1])
            return _axes.reshaped(x, graphs.shape(node))

        return by_axis if max(shape[2:]) > 1 else None


def _largest_factor(count: int) -> int:
    if (factor := max(x for x in range(1, _HIGHEST_KERNEL + 1) if count % x == 0)) == 1:
        raise Refused(f"no kernel divides {count:,} pixels")
    return factor
