"""Pointwise convolutions with too few pixels for CMSIS-NN's pointwise kernel."""

import math
from collections.abc import Iterator

from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix
from qpipe.worker.backends.cortex_m.passes import _calls as calls
from qpipe.worker.ir import graphs
from qpipe.worker.ir.rewrite import Builder

_MOST_PIXELS = 2


class FewPixels(Fix):
    """Runs a 1x1 convolution of one or two pixels on the general kernel, which takes fewer instructions for them.

    Such layers come from `channel-scales`, and follow a global pool. A dilation means nothing to a window of one
    element, but makes CMSIS-NN choose that kernel. It needs four bytes of scratch for each input channel.
    """

    name = "few-pixels"
    kind = "optimization"
    point = "edge"
    targets = ("dsp", "scalar")
    satisfies = "budget"
    takes_ram = True

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        for node in graphs.calls(module, "quantized_conv2d_nhwc"):
            if math.prod(graphs.shape(node)[:3]) <= _MOST_PIXELS and calls.of(node, context).is_pointwise:
                yield node
                build = Builder(node)
                build.replace(calls.again(build, dilation=[2, 2]))
