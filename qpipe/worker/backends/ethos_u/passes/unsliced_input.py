"""Rows and columns that are cut off only because a stride leaves them over."""

import numpy as np

from qpipe.worker.backends.tosa.builder import TosaBuilder
from qpipe.worker.backends.tosa.graph import Operator
from qpipe.worker.backends.tosa.rewriting import TosaPass, array, has_plain_weights, only_source


class UnslicedInput(TosaPass):
    """Gives a strided convolution a larger window with weights of zero, in place of the slice before it.

    TOSA wants a stride to end exactly, so the shortcut of a ResNet gets a slice. Vela keeps a sliced tensor in another
    format than its neighbours, and then cannot write the sum that makes it over one of its operands.
    """

    name = "unsliced-input"
    targets = ("ethos-u",)
    searched = True

    def replacement(self, build: TosaBuilder, operator: Operator) -> str | None:
        if operator.op != "CONV2D" or not has_plain_weights(build.block, operator):
            return None
        part, weight, *others = operator.inputs
        if not (cut := only_source(build.block, part, "SLICE")) or any(build.block.values(cut.inputs[1])):
            return None
        batch, rows, columns, channels = np.subtract(build.shape(cut.inputs[0]), build.shape(part))
        window = operator.attributes
        is_left_over = rows < window["stride"][0] and columns < window["stride"][1] and not (batch or channels)
        if not is_left_over or any(window["pad"][1::2]) or max(window["dilation"]) > 1:
            return None
        weights = np.pad(array(build, weight), ((0, 0), (0, rows), (0, columns), (0, 0)))
        return build.again(operator, [cut.inputs[0], build.constant(weights, build.dtype(weight)), *others])
