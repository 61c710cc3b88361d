"""Whole numbers as the bounds of a float clamp."""

from collections.abc import Iterator

from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import graphs


class ClampBounds(Fix):
    """Writes the bounds of `clamp(0, 6)` as floats.

    The Cortex-M passes turn the bounds of some clamps into codes, and leave others as real values. Only their type
    tells which, so a real bound that is written as a whole number would be taken for a code.
    """

    name = "clamp-bounds"
    point = "final"
    targets = ("cortex-m",)
    satisfies = "lowering-mismatch"
    float_builds = True
    essential = True

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        for node in graphs.calls(module, "clamp"):
            if graphs.is_float(node) and any(isinstance(x, int) for x in (*node.args, *node.kwargs.values())):
                yield node
                node.args, node.kwargs = map_aggregate(
                    (node.args, node.kwargs), lambda x: float(x) if isinstance(x, int) else x
                )
