"""A broadcast that CMSIS-NN's minimum and maximum get wrong."""

from collections.abc import Iterator

from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix
from qpipe.worker.backends.cortex_m.passes import _calls as calls
from qpipe.worker.ir import graphs
from qpipe.worker.ir.rewrite import Builder


class ExtremumBroadcast(Fix):
    """Gives a `minimum` or `maximum` its planes as rows, where one operand has a single value for each plane.

    With `[N, C, 1, 1]` against `[N, C, H, W]`, the C kernel steps twice through the smaller operand for each channel.
    The same bytes as `[N, 1, C, 1]` and `[N, 1, C, H * W]` take another path through it. Nothing is copied.
    """

    name = "extremum-broadcast"
    point = "edge"
    targets = ("cortex-m",)
    satisfies = "isa-contract"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        for node, call in calls.needing(self.name, module, context):
            yield node
            build, operands = Builder(node), []
            for key in ("self", "other"):
                count, channels, height, width = [1, 1, 1, *call.shapes[key]][-4:]
                operands.append(calls.viewed(build, call.options[key], [count, 1, channels, height * width]))
            build.replace(calls.viewed(build, build(node.target, *operands), graphs.shape(node)))
