"""Convolutions that CMSIS-NN's MVE kernel for one row gets wrong."""

from collections.abc import Iterator

from executorch.exir.dialects._ops import ops
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix, Repaired
from qpipe.worker.backends.cortex_m.passes import _calls as calls
from qpipe.worker.ir import graphs
from qpipe.worker.ir.rewrite import Builder


class RowConvolution(Fix):
    """Runs a strided convolution over one row as a convolution over one column.

    On MVE, CMSIS-NN has a special kernel for a single row, which every `Conv1d` reaches. With a stride, it fails or
    miscomputes the ends unless the windows fit the row exactly. A row and a column are the same bytes, so the call is
    given as a column, which the general kernel takes. Nothing is copied.
    """

    name = "row-convolution"
    point = "edge"
    targets = ("mve",)
    satisfies = "isa-contract"
    after = ("long-axis",)  # its pieces may break this limit

    def apply(self, module: GraphModule, context: Context) -> Iterator[Repaired]:
        for node, call in calls.needing(self.name, module, context):
            yield Repaired(node, "it takes the general kernel instead of the one for a row")
            build, given = Builder(node), dict(call.options)
            given |= {key: _turned(build, given[key]) for key in ("input", "weight")}
            given |= {key: given[key][::-1] for key in ("stride", "padding", "dilation")}
            column = build(node.target, *given.values())
            if min(graphs.shape(column)[1:3]) == 1:
                build.replace(_turned(build, column))
            else:  # padding has made more than one column
                build.replace(build(ops.edge.cortex_m.transpose.default, column, [0, 2, 1, 3]))


def _turned(build: Builder, node: Node) -> Node:
    count, height, width, channels = graphs.shape(node)
    return calls.viewed(build, node, [count, width, height, channels])
