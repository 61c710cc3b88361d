"""Makes strided convolutions cheaper on the NPU."""

import math

import numpy as np

from qpipe.worker.backends.tosa.builder import TosaBuilder
from qpipe.worker.backends.tosa.graph import Operator
from qpipe.worker.backends.tosa.rewriting import TosaPass, array, has_plain_weights, only_source

_MOST_CHANNELS = 16
_WIDEST_STRIDE = 3


class FoldedStride(TosaPass):
    """Makes the pixels of one horizontal stride of a convolution a single pixel with more channels.

    The NPU multiplies at least eight channels at a time, however few there are. In a channels-last image the pixels of
    one stride lie side by side, so nothing is copied, and the window has fewer columns.
    """

    name = "folded-stride"
    targets = ("ethos-u",)
    searched = True

    def pays(self, stride: int, channels: int) -> bool:
        return 1 < stride <= _MOST_CHANNELS // channels

    def replacement(self, build: TosaBuilder, operator: Operator) -> str | None:
        if operator.op not in ("CONV2D", "DEPTHWISE_CONV2D") or not has_plain_weights(build.block, operator):
            return None
        source, weight, *others = operator.inputs
        (batch, height, width, channels), window = build.shape(source), operator.attributes
        (top, bottom, left, _), (down, across) = window["pad"], window["stride"]
        if not self.pays(across, channels) or width % across or window["dilation"][1] > 1:
            return None
        weights = array(build, weight)
        if operator.op == "DEPTHWISE_CONV2D":
            if channels > 1:
                return None
            weights = weights.transpose(3, 0, 1, 2)
        outputs, rows, columns, _ = weights.shape
        before, shift = math.ceil(left / across), -left % across
        taps = math.ceil((shift + columns) / across)
        if (after := build.shape(operator.output)[2] + taps - 1 - before - width // across) < 0:
            return None
        weights = np.pad(weights, ((0, 0), (0, 0), (shift, taps * across - shift - columns), (0, 0)))
        operands = [
            build.reshape(source, (batch, height, width // across, across * channels)),
            build.constant(weights.reshape(outputs, rows, taps, -1), build.dtype(weight)),
            *others,
        ]
        changes = {"pad": [top, bottom, before, after], "stride": [down, 1]}
        return build(
            "CONV2D", operands, build.shape(operator.output), build.dtype(operator.output), **{**window, **changes}
        )


class PatchStride(FoldedStride):
    """Rids a convolution of strides of more than 3, such as cut a picture into a vision transformer's patches.

    The NPU has no such stride, and Vela would run a convolution for each pixel of the result. The horizontal one is
    folded into the channels, as by `folded-stride`. Rows of patches that do not overlap become a batch of pictures.
    """

    name = "patch-stride"
    searched = False

    def pays(self, stride: int, channels: int) -> bool:
        return stride > _WIDEST_STRIDE

    def replacement(self, build: TosaBuilder, operator: Operator) -> str | None:
        if operator.op != "RESCALE":
            return super().replacement(build, operator)
        if not (layer := only_source(build.block, operator.inputs[0], "CONV2D")):
            return None
        (source, weight, *others), (down, across) = layer.inputs, layer.attributes["stride"]
        (batch, height, *line), (_, rows, *patches) = build.shape(source), build.shape(layer.output)
        are_apart = down == build.shape(weight)[1] and height == rows * down and not any(layer.attributes["pad"][:2])
        if not (are_apart and across <= _WIDEST_STRIDE < down):
            return None
        operands, shape = (
            [build.reshape(source, (batch * rows, down, *line)), weight, *others],
            (batch * rows, 1, *patches),
        )
        sums = build.again(layer, operands, shape, stride=[1, across])
        return build.reshape(build.again(operator, [sums, *operator.inputs[1:]], shape), build.shape(operator.output))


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
