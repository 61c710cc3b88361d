from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Declined, Fix, Repaired
from qpipe.worker.ir import graphs
from qpipe.worker.ir.rewrite import Builder

aten = torch.ops.aten


class BroadcastOperand(Fix):
    """Expands the smaller operand of an add, subtract, multiply or divide to the result's shape.

    CMSIS-NN's elementwise kernels take operands of one shape, so a squeeze-and-excite gate, a per-channel scale or a
    position embedding stays in float. The expansion runs on the 8-bit integers, and costs one more tensor of RAM.

    The operands of a `where` only get the result's number of axes, which ExecuTorch assumes as it moves transposes.
    """

    name = "broadcast-operand"
    kind = "lowering"
    targets = ("cortex-m",)
    satisfies = "cpu-fallback"
    before = ("output-scales",)

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node | Repaired | Declined]:
        for node in graphs.calls(module, "where"):
            yield from _with_equal_ranks(node, module)
        for node in graphs.calls(module, "add", "sub", "mul", "div"):
            operands = node.all_input_nodes
            if len(operands) != 2 or not all(map(graphs.is_float, operands)):
                continue
            # A single constant is left to `lookup-table`, which needs no memory for it.
            if any(x.op == "get_attr" and graphs.value(x).numel() == 1 for x in operands):
                continue
            for operand in (x for x in operands if graphs.shape(x) != graphs.shape(node)):
                if context.stays_float(node):
                    yield Declined(node, "the spec keeps it in float")
                else:
                    yield Repaired(node, f"{graphs.value(node).numel():,} more bytes are copied")
                    node.replace_input_with(operand, Builder(node)(aten.expand.default, operand, graphs.shape(node)))


def _with_equal_ranks(node: Node, module: GraphModule) -> Iterator[Node]:
    rank, build = len(graphs.shape(node)) if graphs.is_float(node) else 0, Builder(node)
    for operand in (x for x in node.all_input_nodes if 0 < len(graphs.shape(x)) < rank):
        yield node
        shape = [*[1] * rank, *graphs.shape(operand)][-rank:]
        if operand.op == "get_attr" and operand.target not in graphs.written_buffers(module):
            node.replace_input_with(operand, build.constant(graphs.attribute(module, operand).reshape(shape)))
        else:
            node.replace_input_with(operand, build.reshape(operand, shape))
