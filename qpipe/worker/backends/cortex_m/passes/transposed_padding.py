"""Padding that CMSIS-NN's transposed convolution gets wrong."""

from collections.abc import Iterator

import torch
from torch.fx import GraphModule

from qpipe.fixes import Context, Fix, Repaired
from qpipe.worker.backends.cortex_m.passes import _calls as calls
from qpipe.worker.ir import graphs
from qpipe.worker.ir.rewrite import Builder, Constants


class TransposedPadding(Fix):
    """Runs a transposed convolution without its padding, and crops the result.

    One C kernel writes a stride of rows for each input row, whatever the output holds. It overwrites the memory
    after the output if the padding is more than the window less the stride. Before CMSIS-NN 8.0.0 it also misplaces
    its rows if the padding is no multiple of the stride. The other kernel fails at a padding of a whole window. A
    window that is lower than the stride gets rows of zeros.
    """

    name = "transposed-padding"
    point = "edge"
    targets = ("cortex-m",)
    satisfies = "isa-contract"
    after = ("long-axis",)  # its pieces may break this limit

    def apply(self, module: GraphModule, context: Context) -> Iterator[Repaired]:
        for node, call in calls.needing(self.name, module, context):
            build, weight = Builder(node), call.options["weight"]
            if call.is_scattered and (missing := call.options["stride"][0] - call.window[0]) > 0:
                stored = Constants(module, context.weights)[weight]
                weight = build.constant(torch.nn.functional.pad(stored, (0, 0, 0, 0, 0, missing)))
            top, left = call.options["padding"]
            kept = left if left < call.window[1] else 0
            result = calls.again(build, weight=weight, padding=[0, kept])
            for axis, start in ((1, top), (2, left - kept)):
                result = calls.cropped(build, result, axis, start, start + graphs.shape(node)[axis])
            yield Repaired(node, f"{graphs.value(node).numel():,} more bytes are copied")
            build.replace(result)
