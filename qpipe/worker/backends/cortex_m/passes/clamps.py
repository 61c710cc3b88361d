"""Gives each clamp its bounds in the type of the tensor that it clamps."""

from collections.abc import Iterator

import torch
from executorch.exir.dialects._ops import ops
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import graphs
from qpipe.worker.ir.rewrite import Builder


class ClampBounds(Fix):
    """Writes the bounds of `clamp(0, 6)` as floats.

    The Cortex-M passes quantize the bounds of some clamps, and leave others as real values. Only their type tells
    which, so a real bound that is written as a whole number would be taken for a quantized one.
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


class IntegerClamp(Fix):
    """Quantizes the bounds of a ReLU or a clamp that works on 8-bit integers.

    ExecuTorch does this itself, but misses every activation downstream of a linear layer. `relu` then clamps at the
    integer 0, and not at the zero point.
    """

    name = "integer-clamp"
    point = "edge"
    targets = ("cortex-m",)
    satisfies = "kernel-dtype"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        for node in graphs.calls(module):
            bounds, ranges = graphs.clamp_bounds(node), node.meta.get("output_qparams")
            # The backend writes real bounds as floats, so integer ones are codes already.
            in_codes = graphs.is_call(node, "clamp") and not any(isinstance(bound, float) for bound in node.args)
            if bounds and ranges and not in_codes and graphs.value(graphs.source(node)).dtype == torch.int8:
                yield node
                codes = next(iter(ranges.values()))
                steps = (torch.tensor(bounds) / codes.scale).round()
                low, high = (steps + codes.zp).clamp(codes.qmin, codes.qmax).int().tolist()
                build = Builder(node)
                build.replace(build(ops.edge.aten.clamp.default, graphs.source(node), low, high))
