import math

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from qpipe.fixes import Context
from qpipe.worker.ir import decompositions, graphs
from qpipe.worker.ir.decompositions import Decomposition, Refused
from qpipe.worker.ir.origins import op_name
from qpipe.worker.passes.lowering import Lowering, lacks
from qpipe.worker.passes.lowerings import _axes


class CompoundActivation(Lowering):
    """Rewrites PReLU, RReLU, GLU and `log_softmax` into operators that have integer kernels.

    PReLU's slopes are a depthwise convolution, and GLU is two slices, a lookup table and a multiplication.
    `log_softmax` is `x - logsumexp(x)`, since the logarithm of an 8-bit probability knows nothing below 1 in 256.
    """

    name = "compound-activation"

    def decomposition(self, node: Node, context: Context) -> Decomposition | None:
        if graphs.is_call(node, "prelu") and math.prod(graphs.shape(graphs.arguments(node)["weight"])) == 1:
            return _leaky_relu if lacks(node, context) else None
        return _BY_NAME.get(op_name(node)) if lacks(node, context) else None


def _leaky_relu(x: Tensor, weight: Tensor) -> Tensor:
    return functional.leaky_relu(x, float(_slopes(weight)))


def _slopes(weight: Tensor) -> Tensor:
    if not decompositions.is_constant(weight):
        raise Refused("its slopes are not constants")
    return weight


def _prelu(x: Tensor, weight: Tensor) -> Tensor:
    if (_slopes(weight) <= 1).all():
        return torch.maximum(x, _axes.by_channel(x, weight))
    return x + _axes.by_channel(x.clamp(max=0.0), weight - 1)


def _glu(x: Tensor, dim: int) -> Tensor:
    half = x.shape[dim] // 2
    values, gates = (_axes.sliced(x, dim, start, start + half) for start in (0, half))
    return values * gates.sigmoid()


def _log_softmax(x: Tensor, dim: int) -> Tensor:
    lines = _axes.moved(x, dim, -1)
    below_peak = lines - lines.amax([-1], True)
    return _axes.moved(below_peak - _axes.row_sums(below_peak.exp()).log(), -1, dim)


def _rrelu(x: Tensor, lower: float, upper: float, training: bool) -> Tensor:
    if training:
        raise Refused("it draws its slopes at random")
    return functional.leaky_relu(x, (lower + upper) / 2)


_BY_NAME: dict[str, Decomposition] = {"prelu": _prelu, "rrelu": _rrelu, "glu": _glu, "log_softmax": _log_softmax}
