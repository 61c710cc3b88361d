"""Reductions that Vela reshapes, forgetting where in a tensor they work."""

from collections.abc import Iterator

from qpipe.worker.backends.ethos_u.vela import sites
from qpipe.worker.backends.ethos_u.vela.sites import Site, VelaFix
from qpipe.worker.backends.tosa.graph import Block, Operator


class ReductionOffset(VelaFix):
    """Keeps a reduction apart from a slice before it, and from a concatenation or a pad after it.

    Vela reshapes a reduction to get its axis where the NPU wants it, and drops the offsets that it has moved there. The
    reduction then reads more than the slice, or writes over the other operand, as in CBAM's spatial gate.
    """

    name = "reduction-offset"
    targets = ("ethos-u",)

    def sites(self, block: Block) -> Iterator[Site]:
        def is_risky(producer: Operator, reader: Operator) -> bool:
            if producer.op == "SLICE":
                return sites.reduces(block, reader)
            return reader.op in sites.ASSEMBLING and sites.core(block, producer).op in sites.REDUCTIONS

        return sites.edges(block, is_risky)
