"""Finds the large constants that mask some of a tensor's elements, and changes their size."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from qpipe.worker.ir import graphs
from qpipe.worker.ir.rewrite import Builder, Constants

_LARGE = 50
_ARITHMETIC = ("add", "sub", "rsub", "mul", "baddbmm", "neg")
_FILLS = ("masked_fill", "where", "full_like", "fill", "copy", "index_put", "index_fill", "pad", "constant_pad_nd")
_PASSING = ("div", "to", "type_as")


def carriers(reader: Node, constants: Constants) -> list[Node]:
    """Lists the calls through which a mask can reach a reader."""

    def carries(node: Node) -> bool:
        is_carrier = graphs.is_call(node, *_ARITHMETIC, *_FILLS, *_PASSING) or graphs.moves_data(node)
        return is_carrier and node not in constants

    return graphs.reachable(reader, lambda node: list(filter(carries, node.all_input_nodes)))[1:]


def find(reader: Node, constants: Constants, sign: int = -1) -> Iterator[tuple[Node, int]]:
    """Yields each large constant of one sign on the way to a reader, as a node and the position of its argument."""
    for node in carriers(reader, constants):
        if not graphs.is_call(node, *_ARITHMETIC, *_FILLS):
            continue
        # A mask has that sign, unless it is about to be subtracted or multiplied by a negative number.
        either_sign = graphs.is_call(node, "sub", "mul")
        for position, argument in enumerate(node.args):
            value = constants[argument] if isinstance(argument, Node) and argument in constants else argument
            if isinstance(value, int | float) or (
                isinstance(value, Tensor) and value.is_floating_point() and value.numel()
            ):
                values = sign * torch.as_tensor(value, dtype=torch.float64)
                if values.max() >= _LARGE or (either_sign and -values.min() >= _LARGE**2):
                    yield node, position


def setter(node: Node, position: int, constants: Constants) -> Callable[[float], object]:
    """Gives a function that limits the size of a mask."""
    argument: Any = node.args[position]
    if not isinstance(argument, Node):
        return lambda depth: node.update_arg(position, max(-depth, min(depth, float(argument))))
    original = constants[argument]
    node.update_arg(position, own := Builder(node).constant(original))
    return lambda depth: constants[own].copy_(
        torch.where(original.abs() >= _LARGE, original.clamp(-depth, depth), original)
    )
