"""Splits the operators of a graph that came quantized which a quantizer would have split."""

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.worker.ir import graphs, qdq
from qpipe.worker.ir.rewrite import Builder

aten = torch.ops.aten
_PROBABILITY = qdq.Encoding(1 / 256, -128, -128, 127, torch.int8)


def split(module: GraphModule) -> None:
    for node in graphs.calls(module, "matmul", "prelu"):
        if not all(map(qdq.has_encoding, (*node.all_input_nodes, *node.users))):
            continue
        build = Builder(node)
        if graphs.is_call(node, "prelu"):
            build.replace(_prelu(build, node))
        elif min(len(graphs.shape(x)) for x in node.all_input_nodes) > 1:
            build.replace(build.traced(_in_batches, *node.args))


def requantize_softmax(module: GraphModule) -> None:
    """CMSIS-NN's softmax has one encoding for its result. onnxruntime's quantizer gives it another."""
    for node in graphs.calls(module, "softmax"):
        for user in filter(qdq.has_encoding, list(node.users)):
            if qdq.encoding(user).dtype == torch.int8 and qdq.encoding(user) != _PROBABILITY:
                build = Builder(user, like=node)
                user.update_arg(0, build.dequantize(build.quantize(node, _PROBABILITY), _PROBABILITY))


def _in_batches(left: Tensor, right: Tensor) -> Tensor:
    batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    whole = (x if x.shape[:-2].numel() == batch.numel() else x.expand(*batch, -1, -1) for x in (left, right))
    rows, columns = (x.reshape(-1, *x.shape[-2:]) for x in whole)
    return torch.bmm(rows, columns).reshape(*batch, left.shape[-2], right.shape[-1])


def _prelu(build: Builder, node: Node) -> Node:
    """One of the two sides is always 0, so each may be rounded as the result is."""
    source, slopes = node.all_input_nodes
    before, after = qdq.encoding(source), qdq.encoding(next(iter(node.users)))
    by_channel = build.reshape(slopes, [1, -1, *[1] * (len(graphs.shape(source)) - 2)])
    below = build.dequantize(build.quantize(build(aten.clamp.default, source, None, 0), before), before)
    sides = build(aten.relu.default, source), build(aten.mul.Tensor, below, by_channel)
    return build(aten.add.Tensor, *(build.dequantize(build.quantize(x, after), after) for x in sides))
