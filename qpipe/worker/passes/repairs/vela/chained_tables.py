"""Two 16-bit tables in one chain of the U85's, which has room for one."""

from collections.abc import Iterator

from qpipe.worker.backends.ethos_u.vela import sites
from qpipe.worker.backends.ethos_u.vela.sites import Site, VelaFix
from qpipe.worker.backends.ethos_u.vela.trials import upstream
from qpipe.worker.backends.tosa.graph import Block, Operator

_LONGEST_CHAIN = 8
"""In layers: four operations, each with an activation."""


class ChainedTables(VelaFix):
    """Breaks a chain of elementwise operations that has two 16-bit tables.

    Such a table fills the U85's SRAM for tables. Vela loads both before the chain starts, so the second serves twice.
    """

    name = "chained-tables"
    targets = ("u85",)

    def sites(self, block: Block) -> Iterator[Site]:
        def is_wide_table(operator: Operator) -> bool:
            return operator.op == "TABLE" and block.tensors[operator.inputs[0]].dtype == "int16"

        def is_risky(producer: Operator, reader: Operator) -> bool:
            return is_wide_table(reader) and any(map(is_wide_table, upstream(block, [producer], _LONGEST_CHAIN)))

        return sites.edges(block, is_risky)
