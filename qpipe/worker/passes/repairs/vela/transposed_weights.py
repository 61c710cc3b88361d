"""Convolutions whose weights Vela encodes for the depth of their transposed result."""

from collections.abc import Iterator

from qpipe.worker.backends.ethos_u.vela import sites
from qpipe.worker.backends.ethos_u.vela.sites import Site, VelaFix
from qpipe.worker.backends.tosa.graph import Block, Operator


class TransposedWeights(VelaFix):
    """Keeps a convolution with a fused transpose and activation from writing into a concatenation or a pad.

    On the U85, Vela then takes the transposed result's depth for the number of output channels. If that is larger, it
    encodes whatever follows the weights in its heap, and no two builds are alike. That need not show in a trial, so
    this fix applies wherever its pattern occurs.
    """

    name = "transposed-weights"
    targets = ("u85",)
    always = True

    def sites(self, block: Block) -> Iterator[Site]:
        def is_risky(producer: Operator, reader: Operator) -> bool:
            activation = sites.core(block, producer)
            if reader.op not in sites.ASSEMBLING or activation.op not in sites.ACTIVATIONS:
                return False
            transpose = block.producers.get(activation.inputs[0])
            if not (transpose and transpose.op == "TRANSPOSE" and (layer := block.producers.get(transpose.inputs[0]))):
                return False
            is_fused = all(len(block.readers(x.output)) == 1 for x in (layer, transpose, producer))
            changes_depth = block.tensors[layer.output].shape[-1] != block.tensors[transpose.output].shape[-1]
            return is_fused and changes_depth and sites.core(block, layer).op in sites.CONVOLUTIONS

        return sites.edges(block, is_risky)
