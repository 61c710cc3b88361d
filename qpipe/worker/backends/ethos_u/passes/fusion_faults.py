"""Avoids the faults in which Vela fuses operators that the NPU cannot run as one."""

from qpipe.worker.backends.ethos_u.vela import sites
from qpipe.worker.backends.ethos_u.vela.sites import CopyFix
from qpipe.worker.backends.tosa.graph import Block, Operator
from qpipe.worker.backends.tosa.neighbours import upstream

_LONGEST_CHAIN = 8
"""This counts layers: four operations, each with an activation."""
_REORDERING = ("TRANSPOSE", "REVERSE")


class ChainedTables(CopyFix):
    """Breaks a chain of elementwise operations that has two 16-bit tables.

    Such a table fills the U85's SRAM for tables. Vela loads both before the chain starts, so the second serves twice.
    """

    name = "chained-tables"
    targets = ("u85",)

    def is_risky(self, block: Block, producer: Operator, reader: Operator) -> bool:
        def is_wide_table(operator: Operator) -> bool:
            return operator.op == "TABLE" and block.tensors[operator.inputs[0]].dtype == "int16"

        return is_wide_table(reader) and any(map(is_wide_table, upstream(block, [producer], _LONGEST_CHAIN)))


class SecondActivation(CopyFix):
    """Keeps two activations apart that have only a transpose or a reversal between them.

    Vela never fuses an activation into the one just before it, but looks no further back. A second table is then left
    out, and a clamp that follows a table comes before it.
    """

    name = "second-activation"
    targets = ("u85",)

    def is_risky(self, block: Block, producer: Operator, reader: Operator) -> bool:
        if producer.op not in _REORDERING or reader.op not in sites.ACTIVATIONS:
            return False
        return sites.is_op(sites.behind(block, producer, *_REORDERING), *sites.ACTIVATIONS)


class TableSpace(CopyFix):
    """Keeps a table from being fused into a transpose.

    The U55-32 and U55-64 have no SRAM set aside for tables. Vela plans a transpose as if it had none, and loads a fused
    table past the end of the SRAM. A depthwise convolution with a depth multiplier ends in a transpose too.
    """

    name = "table-space"
    targets = ("u55",)

    def is_risky(self, block: Block, producer: Operator, reader: Operator) -> bool:
        transposes = producer.op == "TRANSPOSE" or sites.multiplies_depth(block, sites.core(block, producer))
        return reader.op == "TABLE" and transposes


class TransposedWeights(CopyFix):
    """Keeps a convolution with a fused transpose and activation from writing into a concatenation or a pad.

    On the U85, Vela then takes the transposed result's depth for the number of output channels. If that is larger, it
    encodes whatever follows the weights in its heap, and no two builds are alike. That need not show when qpipe tests
    the compiled stream, so this fix applies wherever its pattern occurs.
    """

    name = "transposed-weights"
    targets = ("u85",)
    always = True

    def is_risky(self, block: Block, producer: Operator, reader: Operator) -> bool:
        activation = sites.core(block, producer)
        if reader.op not in sites.ASSEMBLING or activation.op not in sites.ACTIVATIONS:
            return False
        transpose = block.producers.get(activation.inputs[0])
        if not (transpose and transpose.op == "TRANSPOSE" and (layer := block.producers.get(transpose.inputs[0]))):
            return False
        is_fused = all(len(block.readers(x.output)) == 1 for x in (layer, transpose, producer))
        changes_depth = block.tensors[layer.output].shape[-1] != block.tensors[transpose.output].shape[-1]
        return is_fused and changes_depth and sites.core(block, layer).op in sites.CONVOLUTIONS


class UnsignedInput(CopyFix):
    """Keeps a rescale from an unsigned type from being fused into the operator after it.

    Vela does that when the zero point between them is 0. Values that the rescale would have saturated then pass whole.
    """

    name = "unsigned-input"

    def is_risky(self, block: Block, producer: Operator, reader: Operator) -> bool:
        is_unsigned = producer.op == "RESCALE" and producer.attributes["input_unsigned"]
        return is_unsigned and not any(block.values(producer.inputs[4]))


class WideningRescale(CopyFix):
    """Keeps a rescale to a wider or an unsigned type from being fused into the operator before it.

    Vela does that when the zero point between them is 0. It then bounds the new values by the range of the old type, so
    a `uint8` output never exceeds 127. The U55's resize gets room for the old type only.
    """

    name = "widening-rescale"

    def is_risky(self, block: Block, producer: Operator, reader: Operator) -> bool:
        if reader.op != "RESCALE" or any(block.values(reader.inputs[3])):
            return False
        types = block.tensors[reader.inputs[0]].dtype, block.tensors[reader.output].dtype
        return bool(reader.attributes["output_unsigned"]) or types == ("int8", "int16") or producer.op == "RESIZE"
