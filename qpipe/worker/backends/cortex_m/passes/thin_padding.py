"""Padding that CMSIS-NN's kernel takes for channels-last."""

from collections.abc import Iterator

from executorch.exir.dialects._ops import ops
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Declined, Fix
from qpipe.worker.ir import graphs
from qpipe.worker.ir.rewrite import Builder


class ThinPadding(Fix):
    """Pads a tensor of one channel or one pixel as a three-dimensional tensor.

    Such a tensor is the same bytes in either memory order, and the kernel takes it for channels-last. Once it has been
    padded to more channels or pixels the orders differ, and the next kernel reads the wrong one. Three dimensions
    have one order only. Nothing is copied.
    """

    name = "thin-padding"
    point = "edge"
    targets = ("cortex-m",)
    satisfies = "layout"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node | Declined]:
        for node in graphs.calls(module, "pad"):
            source, before, after, value = graphs.arguments(node).values()
            if graphs.value(node).is_contiguous() or not graphs.value(source).is_contiguous():
                continue
            if graphs.shape(node)[0] == 1:
                yield node
                build, view = Builder(node), ops.edge.aten.view_copy.default
                amounts = ([0, channels, height, width] for _, height, width, channels in (before, after))
                padded = build(node.target, build(view, source, graphs.shape(source)[1:]), *amounts, value)
                build.replace(build(view, padded, graphs.shape(node)))
            else:
                yield Declined(node, "with a batch it needs all four axes")
