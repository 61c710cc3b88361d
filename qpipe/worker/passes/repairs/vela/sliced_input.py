"""Operators that Vela takes apart, forgetting that their input is a slice."""

from collections.abc import Iterator

from qpipe.worker.backends.ethos_u.vela import sites
from qpipe.worker.backends.ethos_u.vela.sites import Site, VelaFix
from qpipe.worker.backends.tosa.graph import Block, Operator

_TAKEN_APART = (*sites.CONVOLUTIONS, "AVG_POOL2D", "MAX_POOL2D", "MATMUL", "RESIZE")


class SlicedInput(VelaFix):
    """Copies a slice before an operator that Vela takes apart.

    Vela has the operator read the slice in place. Where it then makes several of it, for a batch, a dilation, a depth
    multiplier, a third dimension or a transposed convolution, the parts get the offset or the padding of the whole.
    A slice of five dimensions that is reshaped to a batch, as attention's query is, also makes Vela crash for the U55.
    """

    name = "sliced-input"
    targets = ("ethos-u",)

    def sites(self, block: Block) -> Iterator[Site]:
        def is_risky(producer: Operator, reader: Operator) -> bool:
            loses_axes = reader.op == "RESHAPE" and len(block.tensors[reader.inputs[0]].shape) > 4
            return producer.op == "SLICE" and (reader.op in _TAKEN_APART or loses_axes)

        return sites.edges(block, is_risky)
