"""Follows the result of a convolution or a linear layer through the calls that only move it."""

import torch
from torch import Tensor
from torch.fx import Node

from qpipe.worker.ir import graphs, sizes
from qpipe.worker.ir.rewrite import Constants


def has_own_weights(layer: Node, constants: Constants) -> bool:
    """Tells whether its weight and its bias are constants that it shares with no other layer."""
    stored = [x for x in layer.graph.find_nodes(op="get_attr") if x.users]
    sources = {x for given in layer.all_input_nodes[1:] for x in graphs.reachable(given, lambda x: x.all_input_nodes)}
    names = {x.target for x in sources if x.op == "get_attr"}
    is_own = all(len(x.users) == 1 and x in sources for x in stored if x.target in names)
    is_plain = sizes.is_fixed(graphs.value(layer)) and len(graphs.shape(graphs.arguments(layer)["weight"])) > 1
    return is_plain and is_own and all(x in constants for x in sources)


def only_moves(node: Node) -> bool:
    """Tells whether a call moves the elements of one tensor, and adds none."""
    is_plain = not graphs.mutates(node) and not graphs.is_call(node, "pad", "constant_pad_nd", "diag", "as_strided")
    return graphs.moves_data(node) and len(node.all_input_nodes) == 1 and is_plain and "dropout" not in str(node.target)


def positions(layer: Node, node: Node) -> Tensor:
    """Gives for each element of a moved tensor its place in the layer's flattened result."""
    if node is layer:
        return torch.arange(graphs.value(layer).numel()).view(graphs.shape(layer))
    moved = positions(layer, graphs.source(node))
    result: Tensor = graphs.evaluate(node, lambda _: moved.contiguous() if isinstance(moved, Tensor) else moved)
    return result
