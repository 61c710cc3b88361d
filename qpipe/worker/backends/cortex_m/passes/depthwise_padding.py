"""Padding that overruns the scratch buffer of CMSIS-NN's depthwise kernel."""

from collections.abc import Iterator

from torch.fx import GraphModule

from qpipe.fixes import Context, Fix, Repaired
from qpipe.worker.backends.cortex_m.passes import _calls as calls
from qpipe.worker.backends.cortex_m.passes import _padding as padding
from qpipe.worker.ir import graphs
from qpipe.worker.ir.rewrite import Builder


class DepthwisePadding(Fix):
    """Pads the input of a depthwise convolution beforehand, where the padding is higher than the window.

    The DSP kernel clears a row of its scratch buffer for each row of padding, and the buffer holds only one window.
    """

    name = "depthwise-padding"
    point = "edge"
    targets = ("dsp",)
    satisfies = "isa-contract"
    after = ("long-axis",)  # its pieces may break this limit

    def apply(self, module: GraphModule, context: Context) -> Iterator[Repaired]:
        for node, call in calls.needing(self.name, module, context):
            build = Builder(node)
            source = calls.padded(build, graphs.source(node), call, padding.of(node))
            yield Repaired(node, f"{graphs.value(source).numel():,} more bytes are copied")
            build.replace(calls.again(build, input=source, padding=[0, 0]))
