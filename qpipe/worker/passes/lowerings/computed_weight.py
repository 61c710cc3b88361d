from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from qpipe.facts.operators import MATRIX_PRODUCTS
from qpipe.fixes import Context, Fix
from qpipe.worker.ir import floats, graphs
from qpipe.worker.ir.rewrite import Builder, Constants

aten = torch.ops.aten


class ComputedWeight(Fix):
    """Computes ahead of time whatever depends on parameters alone.

    A weight that is sliced, scaled, masked or normalized in `forward` is quantized as an activation, with a zero point
    that the Cortex-M kernels cannot take, and is computed again on every call. It becomes a plain constant, and a
    product with a constant matrix becomes a linear layer.
    """

    name = "computed-weight"
    kind = "lowering"
    requires = ("integer-kernels",)
    satisfies = "cpu-fallback"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        constants = Constants(module)
        for node in graphs.calls(module):
            if node in constants or not _is_affected(node, context):
                continue
            build = Builder(node)
            if not (context.target.takes_float or floats.is_kept(node)) and (linear := _as_linear(node, constants)):
                yield node
                source, *parameters = linear
                build.replace(build(aten.linear.default, source, *map(build.constant, parameters)))
                continue
            computed = [x for x in node.all_input_nodes if x in constants and x.op != "get_attr"]
            for operand in computed:
                if isinstance(value := constants[operand], torch.Tensor):
                    yield node
                    node.replace_input_with(operand, build.constant(value))


def _is_affected(node: Node, context: Context) -> bool:
    if floats.is_kept(node):  # such as a window, or a detector's anchors
        return True
    if context.target.takes_float:  # only a weight has to be a constant
        return graphs.is_call(node, *MATRIX_PRODUCTS)
    if context.target.folds_constants:  # and then trips over those of `addmm`
        return graphs.is_call(node, "addmm")
    return True


def _as_linear(node: Node, constants: Constants) -> tuple[Any, ...] | None:
    """Gives the input, the weight and any bias of the linear layer that a matrix product amounts to."""
    if not graphs.is_call(node, "matmul", "mm", "addmm") or node.kwargs:
        return None
    operands: Any = node.args
    *bias, source, matrix = operands
    if not all(x in constants for x in (matrix, *bias)) or constants[matrix].dim() != 2:
        return None
    weight, biases = constants[matrix].T, [constants[x] for x in bias]
    return (source, weight, *biases) if all(x.shape == weight.shape[:1] for x in biases) else None
