"""Rescales that Vela turns into multiplications, forgetting where in a tensor they work."""

from collections.abc import Iterator

from qpipe.worker.backends.ethos_u.vela import sites
from qpipe.worker.backends.ethos_u.vela.sites import Site, VelaFix
from qpipe.worker.backends.tosa.graph import Block, Operator


class RescaleOffset(VelaFix):
    """Keeps a 32-bit rescale apart from a concatenation, a pad or a slice beside it.

    The U55 and U65 multiply in place of a rescale to or from 32 bits that is fused into nothing, as beside a transposed
    convolution, a maximum or a 16-bit sum. Vela first gives the rescale its neighbour's offset, and then drops that
    when it makes the multiplication. Half of a U-Net's skip connection is never written.
    """

    name = "rescale-offset"
    targets = ("u55",)

    def sites(self, block: Block) -> Iterator[Site]:
        def is_risky(producer: Operator, reader: Operator) -> bool:
            if sites.widens(block, reader):
                only_rescales = producer.op == "RESCALE" and not sites.narrows(block, producer)
                before = sites.source(block, producer.inputs[0]) if only_rescales else producer
                return sites.is_op(before, "SLICE", *sites.ASSEMBLING)
            has_own_fix = sites.multiplies_depth(block, sites.core(block, producer))
            return reader.op in sites.ASSEMBLING and sites.narrows(block, producer) and not has_own_fix

        return sites.edges(block, is_risky)
