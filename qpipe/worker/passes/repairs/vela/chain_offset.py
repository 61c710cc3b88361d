"""Chains of the U85's elementwise operations whose last one forgets that it writes part of a tensor."""

from collections.abc import Iterator

from qpipe.worker.backends.ethos_u.vela import sites
from qpipe.worker.backends.ethos_u.vela.sites import Site, VelaFix
from qpipe.worker.backends.tosa.graph import Block, Operator

_UNARY = ("ABS", "CLZ", "BITWISE_NOT", "LOGICAL_NOT", "NEGATE", "CAST")


class ChainOffset(VelaFix):
    """Keeps a unary operator, such as `abs`, from writing into a concatenation or a pad.

    Vela chains it to the elementwise operation before it, and gives it that one's shape. It then writes with the
    strides of the smaller tensor, as in `cat([x, (a - b).abs()])`.
    """

    name = "chain-offset"
    targets = ("u85",)

    def sites(self, block: Block) -> Iterator[Site]:
        def is_risky(producer: Operator, reader: Operator) -> bool:
            layer = sites.behind(block, producer, *sites.ACTIVATIONS)
            return reader.op in sites.ASSEMBLING and sites.is_op(layer, *_UNARY)

        return sites.edges(block, is_risky)
