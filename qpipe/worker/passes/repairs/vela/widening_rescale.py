"""Rescales to a wider type that Vela clamps to the narrower one."""

from collections.abc import Iterator

from qpipe.worker.backends.ethos_u.vela import sites
from qpipe.worker.backends.ethos_u.vela.sites import Site, VelaFix
from qpipe.worker.backends.tosa.graph import Block, Operator


class WideningRescale(VelaFix):
    """Keeps a rescale to a wider or an unsigned type from being fused into the operator before it.

    Vela does that when the zero point between them is 0. It then bounds the new codes by the range of the old type,
    so a `uint8` output never exceeds 127. The U55's resize gets room for the old type only.
    """

    name = "widening-rescale"
    targets = ("ethos-u",)

    def sites(self, block: Block) -> Iterator[Site]:
        def is_risky(producer: Operator, reader: Operator) -> bool:
            if reader.op != "RESCALE" or any(block.values(reader.inputs[3])):
                return False
            types = block.tensors[reader.inputs[0]].dtype, block.tensors[reader.output].dtype
            return bool(reader.attributes["output_unsigned"]) or types == ("int8", "int16") or producer.op == "RESIZE"

        return sites.edges(block, is_risky)
