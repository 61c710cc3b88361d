import itertools
import math

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from qpipe.fixes import Context
from qpipe.worker.ir import graphs
from qpipe.worker.ir.decompositions import Decomposition
from qpipe.worker.passes.lowering import Lowering
from qpipe.worker.passes.lowerings import _axes

_MOST_TAPS = 32


class SlidingWindow(Lowering):
    """Rewrites `nn.Unfold`, and an `unfold` of a picture into overlapping windows, as strided slices and a `cat`.

    Those are how a filter that is no convolution, such as a median, gets its windows.
    """

    name = "sliding-window"

    def decomposition(self, node: Node, context: Context) -> Decomposition | None:
        given = graphs.arguments(node)
        if graphs.is_call(node, "im2col"):
            return _columns if math.prod(graphs.per_axis(given["kernel_size"], 2)) <= _MOST_TAPS else None
        is_of_a_picture = graphs.is_call(node, "unfold") and len(graphs.shape(node)) > 4  # `canonical-op` has the rest
        return _unfolded if is_of_a_picture and given["step"] < given["size"] <= _MOST_TAPS else None


def _unfolded(x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    taps = _axes.taps(*_axes.around(x, dimension), size, step)
    return torch.cat([tap.reshape(-1, 1) for tap in taps], 1).reshape(x.unfold(dimension, size, step).shape)


def _columns(x: Tensor, kernel_size: list[int], dilation: list[int], padding: list[int], stride: list[int]) -> Tensor:
    down, across = zip(*(graphs.per_axis(given, 2) for given in (kernel_size, stride, dilation)), strict=True)
    top, left = graphs.per_axis(padding, 2)
    planes = x.reshape(-1, *x.shape[-2:])
    planes = functional.pad(planes, (left, left, top, top)) if top or left else planes
    taps = list(itertools.chain.from_iterable(_axes.taps(rows, 2, *across) for rows in _axes.taps(planes, 1, *down)))
    return torch.cat(taps, 1).reshape(*x.shape[:-3], x.shape[-3] * len(taps), -1)
