"""Moves convolutions to the CMSIS-NN kernel that runs them fastest."""

import math
from collections.abc import Iterator

from executorch.exir.dialects._ops import ops
from torch.fx import GraphModule, Node

from qpipe.fixes import Context
from qpipe.worker.backends.cortex_m.passes import _calls as calls
from qpipe.worker.ir import graphs
from qpipe.worker.ir.rewrite import Builder, Constants

_MANY_CHANNELS = 32
"""From so many output channels on, gathering each pixel's window pays."""
_MOST_PIXELS = 2


class SingleChannel(calls.KernelOptimization):
    """Runs a convolution of one input channel on the ordinary kernel, where that takes fewer instructions.

    The first layer on a spectrogram or a grey image has as many groups as channels, so ExecuTorch calls it depthwise.
    That kernel is the faster one only for two output channels, or for a few that come in fours.
    """

    name = "single-channel"
    targets = ("dsp", "scalar")
    takes_ram = True

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        for node in graphs.calls(module, "quantized_depthwise_conv2d_nhwc"):
            given = graphs.arguments(node)
            channels, multiplier = graphs.shape(given["input"])[3], given.pop("depth_multiplier")
            if channels == 1 and (multiplier >= _MANY_CHANNELS or (multiplier > 2 and multiplier % 4)):
                yield node
                build, weight = Builder(node), Constants(module, context.weights)[given["weight"]]
                given["weight"] = build.constant(weight.permute(3, 1, 2, 0))
                build.replace(build(ops.edge.cortex_m.quantized_conv2d_nhwc.default, *given.values()))


class FewPixels(calls.KernelOptimization):
    """Runs a 1x1 convolution of one or two pixels on the general kernel, which takes fewer instructions for them.

    Such layers come from `channel-scales`, and follow a global pool. A dilation means nothing to a window of one
    element, but makes CMSIS-NN choose that kernel. It needs four bytes of scratch for each input channel.
    """

    name = "few-pixels"
    targets = ("dsp", "scalar")
    takes_ram = True

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        for node in graphs.calls(module, "quantized_conv2d_nhwc"):
            if math.prod(graphs.shape(node)[:3]) <= _MOST_PIXELS and calls.of(node, context).is_pointwise:
                yield node
                build = Builder(node)
                build.replace(calls.again(build, dilation=[2, 2]))
