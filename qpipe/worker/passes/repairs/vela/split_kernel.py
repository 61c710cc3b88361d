"""Convolutions that Vela splits into parts of their kernel, one of which the NPU cannot run."""

from collections.abc import Iterator

from qpipe.worker.backends.ethos_u.vela import forms, sites
from qpipe.worker.backends.ethos_u.vela.sites import Site, VelaFix
from qpipe.worker.backends.tosa.graph import Block


class SplitKernel(VelaFix):
    """Pads or crops apart from a convolution, or splits its channels, where Vela takes its kernel apart.

    It does so for a stride above 3, a dilation above 2, a third dimension, and the U85's transposed convolution. One of
    the operations may read nothing but padding, which gives it an input of no size. On the U85, one that goes on from
    the accumulators of another may be split by channels, and each part then starts from those of the first channels.
    """

    name = "split-kernel"
    targets = ("ethos-u",)

    def sites(self, block: Block) -> Iterator[Site]:
        for operator in block.computations:
            if rewrites := list(forms.of_convolution(block, operator)):
                convolution = sites.core(block, operator)
                window, is_always_split = convolution.attributes, convolution.op in ("CONV3D", "TRANSPOSE_CONV2D")
                if is_always_split or max(window["stride"]) > 3 or max(window["dilation"]) > 2:
                    yield Site(operator, rewrites)
