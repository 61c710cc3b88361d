"""Two activations in one operation of the U85's, which has room for one."""

from collections.abc import Iterator

from qpipe.worker.backends.ethos_u.vela import sites
from qpipe.worker.backends.ethos_u.vela.sites import Site, VelaFix
from qpipe.worker.backends.tosa.graph import Block, Operator

_REORDERING = ("TRANSPOSE", "REVERSE")


class SecondActivation(VelaFix):
    """Keeps two activations apart that have only a transpose or a reversal between them.

    Vela never fuses an activation into the one just before it, but looks no further back. A second table is then left
    out, and a clamp that follows a table comes before it.
    """

    name = "second-activation"
    targets = ("u85",)

    def sites(self, block: Block) -> Iterator[Site]:
        def is_risky(producer: Operator, reader: Operator) -> bool:
            if producer.op not in _REORDERING or reader.op not in sites.ACTIVATIONS:
                return False
            return sites.is_op(sites.behind(block, producer, *_REORDERING), *sites.ACTIVATIONS)

        return sites.edges(block, is_risky)
