"""Rescales that Vela splits, forgetting the place or the shape of their result."""

from collections.abc import Iterator

from qpipe.worker.backends.ethos_u.vela import sites
from qpipe.worker.backends.ethos_u.vela.sites import Site, VelaFix
from qpipe.worker.backends.tosa.graph import Block, Operator


class SplitRescale(VelaFix):
    """Keeps a rescale in one piece between two concatenations or pads, and before a reshape with several readers.

    Vela makes one rescale for each producer or each reader, in the hope of fusing them. Those for the operands of a
    concatenation lack the offset of their result in the next. Those for readers get the reader's shape.
    """

    name = "split-rescale"
    targets = ("ethos-u",)

    def sites(self, block: Block) -> Iterator[Site]:
        def is_risky(producer: Operator, reader: Operator) -> bool:
            if producer.op != "RESCALE":
                return False
            if reader.op == "RESHAPE":
                return len(block.readers(reader.output)) > 1
            before = sites.source(block, producer.inputs[0])
            return reader.op in sites.ASSEMBLING and sites.is_op(before, *sites.ASSEMBLING)

        return sites.edges(block, is_risky)
