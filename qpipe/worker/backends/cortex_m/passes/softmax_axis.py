from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Declined, Fix
from qpipe.worker.ir import attention, graphs
from qpipe.worker.ir.rewrite import Builder

aten = torch.ops.aten


class SoftmaxAxis(Fix):
    """Turns any softmax into one over the rows of a matrix.

    CMSIS-NN's softmax works along the last axis. The quantizer also mistakes some four-axis tensors, such as the
    scores of single-head attention, for channels-last, and then refuses even that axis.
    """

    name = "softmax-axis"
    kind = "lowering"
    targets = ("cortex-m",)
    satisfies = "cpu-fallback"
    before = ("computed-weight",)  # opening attention up brings more constants

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node | Declined]:
        for node in graphs.calls(module, "scaled_dot_product_attention"):
            scores = [*graphs.shape(node)[:-1], graphs.shape(graphs.arguments(node)["key"])[-2]]
            if _looks_channels_last(scores) and not context.stays_float(node):
                attention.spell_out(node)
        for node in graphs.calls(module, "softmax"):
            shape, axis = graphs.shape(node), graphs.arguments(node)["dim"]
            is_last = axis % max(1, len(shape)) == len(shape) - 1
            if (is_last and not _looks_channels_last(shape)) or not shape:
                continue
            if context.stays_float(node):
                yield Declined(node, "the spec keeps it in float")
                continue
            yield node
            build, source = Builder(node), graphs.source(node)
            turned = source if is_last else build(aten.transpose.int, source, axis, -1)
            rows = build(aten.softmax.int, build(aten.reshape.default, turned, [-1, shape[axis]]), -1)
            result = build(aten.reshape.default, rows, graphs.shape(turned))
            build.replace(result if is_last else build(aten.transpose.int, result, axis, -1))


def _looks_channels_last(shape: list[int]) -> bool:
    return len(shape) == 4 and (shape[1] == 1 or shape[2:] == [1, 1])
