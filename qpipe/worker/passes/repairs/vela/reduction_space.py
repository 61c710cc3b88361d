"""Results between two reductions, for which Vela sets aside too little memory."""

from collections.abc import Iterator

from qpipe.worker.backends.ethos_u.vela import sites
from qpipe.worker.backends.ethos_u.vela.sites import Site, VelaFix
from qpipe.worker.backends.tosa.graph import Block, Operator


class ReductionSpace(VelaFix):
    """Keeps a reduction apart from a sum before it, as in `x.sum(2).amax(-1)`.

    Vela reshapes both, so that the tensor between them has one channel, and stores that in bricks of 16. It sets aside
    memory for the old shape, and the sum writes up to 16 times as much.
    """

    name = "reduction-space"
    targets = ("ethos-u",)

    def sites(self, block: Block) -> Iterator[Site]:
        def is_risky(producer: Operator, reader: Operator) -> bool:
            return sites.core(block, producer).op in sites.REDUCTIONS and sites.reduces(block, reader)

        return sites.edges(block, is_risky)
