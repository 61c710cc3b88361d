"""Depthwise convolutions that use their result's place for work in progress."""

from collections.abc import Iterator

from qpipe.worker.backends.ethos_u.vela import sites
from qpipe.worker.backends.ethos_u.vela.sites import Site, VelaFix
from qpipe.worker.backends.tosa.graph import Block, Operator


class DepthMultiplier(VelaFix):
    """Keeps a depthwise convolution with a depth multiplier from writing into a concatenation or a pad.

    Vela makes one convolution for each multiple, and transposes their results into order. It does all that in the
    result's tensor, from its start, over the other operands.
    """

    name = "depth-multiplier"
    targets = ("ethos-u",)

    def sites(self, block: Block) -> Iterator[Site]:
        def is_risky(producer: Operator, reader: Operator) -> bool:
            layer = sites.behind(block, producer, *sites.ACTIVATIONS)
            return reader.op in sites.ASSEMBLING and sites.multiplies_depth(block, layer)

        return sites.edges(block, is_risky)
