"""Bounds each element of a quantized graph's tensors from below and above, whatever the inputs are."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.worker.ir import graphs, qdq
from qpipe.worker.ir.rewrite import Constants

_RISING = ("avg_pool2d", "avg_pool1d", "adaptive_avg_pool2d", "max_pool2d", "mean", "pad", "constant_pad_nd")
_RESHAPES = ("view", "reshape", "flatten", "squeeze", "unsqueeze")
_LAYERS = ("conv1d", "conv2d", "linear")
_DOUBT = 0.05
"""A kernel may round a value the other way if it is within this many quantization steps of a tie."""


class Bounds(NamedTuple):
    low: Tensor
    high: Tensor


def find(module: GraphModule, constants: Constants) -> dict[Node, Bounds]:
    """Returns bounds for the nodes of which anything is known. Codes are always within their type."""
    known: dict[Node, Bounds] = {}
    for node in module.graph.nodes:
        if node not in constants and (bounds := _bounds(node, known, constants)):
            known[node] = bounds
    return known


def _bounds(node: Node, known: dict[Node, Bounds], constants: Constants) -> Bounds | None:
    variables = [x for x in node.all_input_nodes if x not in constants]
    source = known.get(variables[0]) if len(variables) == 1 and node.args[0] is variables[0] else None

    def call(x: Tensor, **changes: Any) -> Any:
        target: Any = node.target
        _, *others = (graphs.arguments(node) | changes).items()
        return target(x, **{key: constants[value] if isinstance(value, Node) else value for key, value in others})

    if qdq.has_encoding(node):
        encoding, shape = qdq.encoding(node), graphs.shape(node)
        if qdq.is_dequantize(node):
            limits = torch.iinfo(encoding.dtype)
            return Bounds(*map(encoding.decode, source or (torch.full(shape, x) for x in (limits.min, limits.max))))
        doubt = encoding.scale * _DOUBT
        return source and Bounds(encoding.encode(source.low - doubt), encoding.encode(source.high + doubt))
    if not source:
        return None
    if clamp := graphs.clamp_bounds(node):
        return Bounds(*(x.clamp(*clamp) for x in source))
    if graphs.is_call(node, *_RISING, *_RESHAPES):
        return Bounds(*(call(x.clone()) for x in source))
    if graphs.is_call(node, *_LAYERS):
        middle, weight = call((source.low + source.high) / 2), constants[graphs.arguments(node)["weight"]]
        reach = call((source.high - source.low) / 2, weight=weight.abs(), bias=None)
        return Bounds(middle - reach, middle + reach)
    return None
