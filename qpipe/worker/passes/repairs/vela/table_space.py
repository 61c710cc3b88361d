"""Tables for which the two smallest NPUs have no room left."""

from collections.abc import Iterator

from qpipe.worker.backends.ethos_u.vela import sites
from qpipe.worker.backends.ethos_u.vela.sites import Site, VelaFix
from qpipe.worker.backends.tosa.graph import Block, Operator


class TableSpace(VelaFix):
    """Keeps a table from being fused into a transpose.

    The U55-32 and U55-64 have no SRAM set aside for tables. Vela plans a transpose as if it had none, and loads a fused
    table past the end of the SRAM. A depthwise convolution with a depth multiplier ends in a transpose too.
    """

    name = "table-space"
    targets = ("u55",)

    def sites(self, block: Block) -> Iterator[Site]:
        def is_risky(producer: Operator, reader: Operator) -> bool:
            transposes = producer.op == "TRANSPOSE" or sites.multiplies_depth(block, sites.core(block, producer))
            return reader.op == "TABLE" and transposes

        return sites.edges(block, is_risky)
