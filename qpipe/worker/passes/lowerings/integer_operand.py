from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import graphs, pointwise
from qpipe.worker.ir.rewrite import Builder


class IntegerOperand(Fix):
    """Converts an integer tensor to float before it is used as a real number, as in `x / count` or `sin(position)`.

    PyTorch converts it unasked. The backends do not, and look for an integer kernel that gives a real result.
    """

    name = "integer-operand"
    kind = "lowering"
    satisfies = "cpu-fallback"
    float_builds = True
    after = ("counter-range", "integer-mask")

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        fixed = graphs.constants(module)
        for node in filter(_converts_unasked, graphs.calls(module)):
            for operand in (x for x in node.all_input_nodes if graphs.is_whole(x) and x not in fixed):
                yield node
                converted = Builder(node)(torch.ops.aten.to.dtype, operand, graphs.value(node).dtype)
                node.replace_input_with(operand, converted)


def _converts_unasked(node: Node) -> bool:
    takes_any_type = graphs.is_call(node, "to", "to_dim_order", "type_as", "full_like", "ones_like", "zeros_like")
    return graphs.is_float(node) and pointwise.is_elementwise(node) and not takes_any_type
