"""Activations that Vela fuses into a transpose, along with their place in a larger tensor."""

from collections.abc import Iterator

from qpipe.worker.backends.ethos_u.vela import sites
from qpipe.worker.backends.ethos_u.vela.sites import Site, VelaFix
from qpipe.worker.backends.tosa.graph import Block, Operator


class ActivationOffset(VelaFix):
    """Keeps an activation that follows a transpose from writing into a concatenation or a pad.

    Vela fuses the two, and the U55's transpose then writes with the strides of the smaller tensor.
    """

    name = "activation-offset"
    targets = ("ethos-u",)

    def sites(self, block: Block) -> Iterator[Site]:
        def is_risky(producer: Operator, reader: Operator) -> bool:
            is_activation = sites.core(block, producer).op in sites.ACTIVATIONS
            before = sites.behind(block, producer, *sites.ACTIVATIONS)
            return reader.op in sites.ASSEMBLING and is_activation and sites.is_op(before, "TRANSPOSE")

        return sites.edges(block, is_risky)
