"""Quantizes the inputs of linear layers row by row, where that is done as the program runs.

PyTorch's graph gives such a tensor one scale. XNNPACK's kernel gives each row its own, which is much more exact, so the
program is compared with a graph that does the same.
"""

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.worker.ir import graphs, qdq

_CODES = 255


def by_rows(module: GraphModule) -> None:
    for node in graphs.calls(module):
        if qdq.is_dequantize(node) and qdq.is_dynamic(node) and all(graphs.is_call(x, "linear") for x in node.users):
            node.target, node.args, node.kwargs = _rounded, (graphs.source(graphs.source(node)),), {}
    module.graph.eliminate_dead_code()
    module.recompile()


def roundings(module: GraphModule) -> list[Node]:
    """Lists the calls that `by_rows` has put in."""
    return [node for node in graphs.calls(module) if node.target is _rounded]


def steps(x: Tensor) -> Tensor:
    """Gives a scale for each row. A range always holds zero."""
    span = x.amax(-1, keepdim=True).clamp(min=0) - x.amin(-1, keepdim=True).clamp(max=0)
    return torch.where(span > 0, span / _CODES, 1)


def _rounded(x: Tensor) -> Tensor:
    step = steps(x)
    lowest = (x.amin(-1, keepdim=True).clamp(max=0) / step).round()
    return (x / step).round().clamp(lowest, lowest + _CODES) * step
