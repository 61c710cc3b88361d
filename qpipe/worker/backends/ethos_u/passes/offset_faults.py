"""Avoids the faults in which Vela loses the offset of a slice, a concatenation or a pad."""

from qpipe.worker.backends.ethos_u.vela import sites
from qpipe.worker.backends.ethos_u.vela.sites import CopyFix
from qpipe.worker.backends.tosa.graph import Block, Operator

_UNARY = ("ABS", "CLZ", "BITWISE_NOT", "LOGICAL_NOT", "NEGATE", "CAST")
_TAKEN_APART = (*sites.CONVOLUTIONS, "AVG_POOL2D", "MAX_POOL2D", "MATMUL", "RESIZE")


class ActivationOffset(CopyFix):
    """Keeps an activation that follows a transpose from writing into a concatenation or a pad.

    Vela fuses the two, and the U55's transpose then writes with the strides of the smaller tensor.
    """

    name = "activation-offset"

    def is_risky(self, block: Block, producer: Operator, reader: Operator) -> bool:
        is_activation = sites.core(block, producer).op in sites.ACTIVATIONS
        before = sites.behind(block, producer, *sites.ACTIVATIONS)
        return reader.op in sites.ASSEMBLING and is_activation and sites.is_op(before, "TRANSPOSE")


class ChainOffset(CopyFix):
    """Keeps a unary operator, such as `abs`, from writing into a concatenation or a pad.

    Vela chains it to the elementwise operation before it, and gives it that one's shape. It then writes with the
    strides of the smaller tensor, as in `cat([x, (a - b).abs()])`.
    """

    name = "chain-offset"
    targets = ("u85",)

    def is_risky(self, block: Block, producer: Operator, reader: Operator) -> bool:
        layer = sites.behind(block, producer, *sites.ACTIVATIONS)
        return reader.op in sites.ASSEMBLING and sites.is_op(layer, *_UNARY)


class DepthMultiplier(CopyFix):
    """Keeps a depthwise convolution with a depth multiplier from writing into a concatenation or a pad.

    Vela makes one convolution for each multiple, and transposes their results into order. It does all that in the
    result's tensor, from its start, over the other operands.
    """

    name = "depth-multiplier"

    def is_risky(self, block: Block, producer: Operator, reader: Operator) -> bool:
        layer = sites.behind(block, producer, *sites.ACTIVATIONS)
        return reader.op in sites.ASSEMBLING and sites.multiplies_depth(block, layer)


class ReductionOffset(CopyFix):
    """Keeps a reduction apart from a slice before it, and from a concatenation or a pad after it.

    Vela reshapes a reduction to get its axis where the NPU wants it, and drops the offsets that it has moved there. The
    reduction then reads more than the slice, or writes over the other operand, as in CBAM's spatial gate.
    """

    name = "reduction-offset"

    def is_risky(self, block: Block, producer: Operator, reader: Operator) -> bool:
        if producer.op == "SLICE":
            return sites.reduces(block, reader)
        return reader.op in sites.ASSEMBLING and sites.core(block, producer).op in sites.REDUCTIONS


class RescaleOffset(CopyFix):
    """Keeps a 32-bit rescale apart from a concatenation, a pad or a slice beside it.

    The U55 and U65 multiply in place of a rescale to or from 32 bits that is fused into nothing, as beside a transposed
    convolution, a maximum or a 16-bit sum. Vela first gives the rescale its neighbour's offset, and then drops that
    when it makes the multiplication. Half of a U-Net's skip connection is never written.
    """

    name = "rescale-offset"
    targets = ("u55",)

    def is_risky(self, block: Block, producer: Operator, reader: Operator) -> bool:
        if sites.widens(block, reader):
            only_rescales = producer.op == "RESCALE" and not sites.narrows(block, producer)
            before = sites.source(block, producer.inputs[0]) if only_rescales else producer
            return sites.is_op(before, "SLICE", *sites.ASSEMBLING)
        has_own_fix = sites.multiplies_depth(block, sites.core(block, producer))
        return reader.op in sites.ASSEMBLING and sites.narrows(block, producer) and not has_own_fix


class SlicedInput(CopyFix):
    """Copies a slice before an operator that Vela takes apart.

    Vela has the operator read the slice in place. Where it then makes several of it, for a batch, a dilation, a depth
    multiplier, a third dimension or a transposed convolution, the parts get the offset or the padding of the whole.
    A slice of five dimensions that is reshaped to a batch, as attention's query is, also makes Vela crash for the U55.
    """

    name = "sliced-input"

    def is_risky(self, block: Block, producer: Operator, reader: Operator) -> bool:
        loses_axes = reader.op == "RESHAPE" and len(block.tensors[reader.inputs[0]].shape) > 4
        return producer.op == "SLICE" and (reader.op in _TAKEN_APART or loses_axes)


class SplitRescale(CopyFix):
    """Keeps a rescale in one piece between two concatenations or pads, and before a reshape with several readers.

    Vela makes one rescale for each producer or each reader, in the hope of fusing them. Those for the operands of a
    concatenation lack the offset of their result in the next. Those for readers get the reader's shape.
    """

    name = "split-rescale"

    def is_risky(self, block: Block, producer: Operator, reader: Operator) -> bool:
        if producer.op != "RESCALE":
            return False
        if reader.op == "RESHAPE":
            return len(block.readers(reader.output)) > 1
        before = sites.source(block, producer.inputs[0])
        return reader.op in sites.ASSEMBLING and sites.is_op(before, *sites.ASSEMBLING)
