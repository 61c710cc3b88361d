"""Avoids the faults in which Vela reshapes, merges or splits an operator wrongly."""

from collections.abc import Iterator

from qpipe.worker.backends.ethos_u.vela import rewrites, sites
from qpipe.worker.backends.ethos_u.vela.compilation import Site
from qpipe.worker.backends.ethos_u.vela.sites import CopyFix, SiteFix
from qpipe.worker.backends.tosa.builder import TosaBuilder
from qpipe.worker.backends.tosa.graph import Array, Block, Operator


class ConstantPart(SiteFix):
    """Transposes a constant ahead of time, where it is one of the parts of a concatenation.

    Vela computes such a transpose itself, and may then write the other parts beside its result, among the constants.
    """

    name = "constant-part"

    def sites(self, block: Block) -> Iterator[Site]:
        for join in (x for x in block.computations if x.op == "CONCAT"):
            if any(_transposed_constant(block, name) is not None for name in join.inputs):
                yield Site(join, [rewrites.Rewrite(join.output, _with_constants_folded, "a constant before CONCAT")])


def _transposed_constant(block: Block, name: str) -> Array | None:
    producer = block.producers.get(name)
    if not (producer and producer.op == "TRANSPOSE" and block.is_constant(producer.inputs[0])):
        return None
    return block.array(producer.inputs[0]).transpose(producer.attributes["perms"])


def _with_constants_folded(build: TosaBuilder, join: Operator) -> str:
    parts = ((name, _transposed_constant(build.block, name)) for name in join.inputs)
    return build.again(join, [name if x is None else build.constant(x, build.dtype(name)) for name, x in parts])


class MergedTranspose(SiteFix):
    """Gives a transpose its own copy of an operand that is also an output of the partition.

    Where Vela merges two transposes, it drops such a tensor, and the stream has one output too few.
    """

    name = "merged-transpose"

    def sites(self, block: Block) -> Iterator[Site]:
        for reader in block.computations:
            if reader.op in ("TRANSPOSE", "MATMUL"):  # Vela transposes a product's second operand
                for position in rewrites.copyable_operands(block, reader):
                    producer = sites.source(block, name := reader.inputs[position])
                    if name in block.outputs or (producer and producer.output in block.outputs):
                        yield sites.copied(reader, position)


class ReductionSpace(CopyFix):
    """Keeps a reduction apart from a sum before it, as in `x.sum(2).amax(-1)`.

    Vela reshapes both, so that the tensor between them has one channel, and stores that in blocks of 16 channels. It
    sets aside memory for the old shape, and the sum writes up to 16 times as much.
    """

    name = "reduction-space"

    def is_risky(self, block: Block, producer: Operator, reader: Operator) -> bool:
        return sites.core(block, producer).op in sites.REDUCTIONS and sites.reduces(block, reader)


class SplitKernel(SiteFix):
    """Pads or crops apart from a convolution, or splits its channels, where Vela takes its kernel apart.

    It does so for a stride above 3, a dilation above 2, a third dimension, and the U85's transposed convolution. One of
    the operations may read nothing but padding, which gives it an input of no size. On the U85, one that goes on from
    the accumulators of another may be split by channels, and each part then starts from those of the first channels.
    """

    name = "split-kernel"

    def sites(self, block: Block) -> Iterator[Site]:
        for operator in block.computations:
            if options := list(rewrites.of_convolution(block, operator)):
                convolution = sites.core(block, operator)
                window, is_always_split = convolution.attributes, convolution.op in ("CONV3D", "TRANSPOSE_CONV2D")
                if is_always_split or max(window["stride"]) > 3 or max(window["dilation"]) > 2:
                    yield Site(operator, options)


class StaleShape(SiteFix):
    """Gives a minimum over an axis, or a select, tensors of its own beside a reshape.

    Vela removes a reshape by giving its shape to the tensor before it. The U55's minimum and the U85's select are
    expanded into other operators later, which take their shapes from the tensors.
    """

    name = "stale-shape"

    def sites(self, block: Block) -> Iterator[Site]:
        def reshapes(operator: Operator | None) -> bool:
            return operator is not None and sites.only_reshapes(block, operator)

        for operator in block.computations:
            if operator.op in ("REDUCE_MIN", "SELECT"):
                for position in rewrites.copyable_operands(block, operator):
                    name = operator.inputs[position]
                    if any(map(reshapes, (block.producers.get(name), *block.readers(name)))):
                        yield sites.copied(operator, position)
                for reader in filter(reshapes, block.readers(operator.output)):
                    yield from (
                        sites.copied(reader, position) for position in rewrites.copyable_operands(block, reader)
                    )
