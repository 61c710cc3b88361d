"""Transposes that Vela merges, although the tensor before or between them is an output."""

from collections.abc import Iterator

from qpipe.worker.backends.ethos_u.vela import forms, sites
from qpipe.worker.backends.ethos_u.vela.sites import Site, VelaFix
from qpipe.worker.backends.tosa.graph import Block


class MergedTranspose(VelaFix):
    """Gives a transpose its own copy of an operand that is also an output of the partition.

    Where Vela merges two transposes, it drops such a tensor, and the stream has one output too few.
    """

    name = "merged-transpose"
    targets = ("ethos-u",)

    def sites(self, block: Block) -> Iterator[Site]:
        for reader in block.computations:
            if reader.op in ("TRANSPOSE", "MATMUL"):  # Vela transposes a product's second operand
                for position in forms.copyable_operands(block, reader):
                    producer = sites.source(block, name := reader.inputs[position])
                    if name in block.outputs or (producer and producer.output in block.outputs):
                        yield sites.copied(reader, position)
