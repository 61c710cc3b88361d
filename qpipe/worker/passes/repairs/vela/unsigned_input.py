"""Rescales from `uint8` that Vela fuses into their reader, without their saturation."""

from collections.abc import Iterator

from qpipe.worker.backends.ethos_u.vela import sites
from qpipe.worker.backends.ethos_u.vela.sites import Site, VelaFix
from qpipe.worker.backends.tosa.graph import Block, Operator


class UnsignedInput(VelaFix):
    """Keeps a rescale from an unsigned type from being fused into the operator after it.

    Vela does that when the zero point between them is 0. Codes that the rescale would have saturated then pass whole.
    """

    name = "unsigned-input"
    targets = ("ethos-u",)

    def sites(self, block: Block) -> Iterator[Site]:
        def is_risky(producer: Operator, _: Operator) -> bool:
            is_unsigned = producer.op == "RESCALE" and producer.attributes["input_unsigned"]
            return is_unsigned and not any(block.values(producer.inputs[4]))

        return sites.edges(block, is_risky)
