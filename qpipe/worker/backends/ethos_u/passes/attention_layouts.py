"""Lays the tensors of attention out as the NPU takes them fastest."""

import math

from qpipe.worker.backends.tosa.builder import TosaBuilder
from qpipe.worker.backends.tosa.graph import Operator
from qpipe.worker.backends.tosa.rewriting import TosaPass, only_source

_FEWEST_ROWS = 16


class RowMaximum(TosaPass):
    """Transposes a tensor before its maximum or minimum is taken along the last axis, as in a softmax.

    The NPU reduces across pixels, with many channels side by side. Vela gives it each row as pixels of one channel,
    which takes four cycles for each element.
    """

    name = "row-maximum"
    targets = ("u85",)

    def replacement(self, build: TosaBuilder, operator: Operator) -> str | None:
        if (
            operator.op not in ("REDUCE_MAX", "REDUCE_MIN")
            or not 2 <= len(shape := build.shape(operator.inputs[0])) <= 4
        ):
            return None
        (*others, rows, _), last = shape, len(shape) - 1
        if operator.attributes["axis"] != last or rows < _FEWEST_ROWS:
            return None
        columns = build.transpose(operator.inputs[0], (*range(last - 1), last, last - 1))
        return build.reshape(
            build.again(operator, [columns], (*others, 1, rows), axis=last - 1), build.shape(operator.output)
        )


class KeyLayout(TosaPass):
    """Transposes attention's keys in two steps: into heads, and then within each head.

    The NPU reads the second operand of a product transposed, so Vela cancels the second step. A transpose in one step
    is fused into the layer before it, which then takes fifteen times as long.
    """

    name = "key-layout"
    targets = ("u85",)

    def replacement(self, build: TosaBuilder, operator: Operator) -> str | None:
        if operator.op != "MATMUL":
            return None
        queries, keys, *others = operator.inputs
        heads, width, tokens = build.shape(keys)
        reshape = only_source(build.block, keys, "RESHAPE")
        if not (transpose := only_source(build.block, reshape.inputs[0] if reshape else keys, "TRANSPOSE")):
            return None
        (source,), order = transpose.inputs, transpose.attributes["perms"]
        moved = [axis for axis in order if build.shape(source)[axis] > 1]
        sizes = [build.shape(source)[axis] for axis in sorted(moved)]
        # The axis of the tokens goes last, from behind any batch.
        if len(moved) < 2 or moved[:-1] != sorted(moved[:-1]) or build.shape(source)[moved[-1]] != tokens:
            return None
        batch = math.prod(sizes[: sorted(moved).index(moved[-1])])
        if heads % batch or heads == batch:
            return None
        by_head = build.transpose(build.reshape(source, (batch, tokens, heads // batch, width)), (0, 2, 1, 3))
        return build.again(
            operator, [queries, build.transpose(build.reshape(by_head, (heads, tokens, width)), (0, 2, 1)), *others]
        )
