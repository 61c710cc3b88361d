"""Replaces the transpose and the conversion of an input with a convolution.

The NPU transposes a few bytes at a time. Seen as channels-last, an image of three planes is three rows, and a
convolution over all of them can put each value wherever it likes.
"""

import math

import numpy as np
import tosa_serializer as ts

from qpipe.worker.backends.tosa.builder import TosaBuilder
from qpipe.worker.backends.tosa.graph import Array, Block, Operator
from qpipe.worker.backends.tosa.rewriting import TosaPass, array, has_plain_weights, only_source

_LANES = 16
_PIXELS = 16
_SHIFT = 30
_MOST_PLANES = 4
_LONGEST_AXIS = 1 << 16


class InputLayer(TosaPass):
    """Joins the layer that normalises an input with the transpose or the conversion from `uint8` before it.

    Either of those takes the NPU longer than the joined layer does. A conversion that stands alone is done on many
    pixels at a time, since over three channels most lanes are idle.
    """

    name = "input-layer"
    targets = ("ethos-u",)

    def replacement(self, build: TosaBuilder, operator: Operator) -> str | None:
        if operator.op != "RESCALE":
            return None
        layer = only_source(build.block, operator.inputs[0], "DEPTHWISE_CONV2D")
        if layer and _is_pointwise(build.block, layer):
            return _joined(build, layer, operator)
        if _drops_sign(build.block, operator) and not _normalizer_after(build.block, operator):
            return _widened(build, operator)
        return None


def _is_pointwise(block: Block, layer: Operator) -> bool:
    height, width, _, multiplier = block.tensors[layer.inputs[1]].shape
    is_single = max(height, width, multiplier, *layer.attributes["stride"]) == 1 and not any(layer.attributes["pad"])
    is_8_bit = {block.tensors[name].dtype for name in layer.inputs[:2]} == {"int8"}
    return is_single and is_8_bit and has_plain_weights(block, layer)


def _drops_sign(block: Block, operator: Operator) -> bool:
    """Tells whether an operator turns each unsigned byte into the signed one that is 128 less."""
    if operator.op != "RESCALE" or not operator.attributes["input_unsigned"] or operator.attributes["per_channel"]:
        return False
    (multiplier,), (shift,), (before,), (after,) = map(block.values, operator.inputs[1:])
    is_8_bit = {block.tensors[name].dtype for name in (operator.inputs[0], operator.output)} == {"int8"}
    return is_8_bit and multiplier == 1 << shift and before % 256 - after == 128


def _normalizer_after(block: Block, operator: Operator) -> bool:
    readers = block.readers(operator.output)
    if len(readers) != 1:
        return False
    if readers[0].op in ("RESHAPE", "TRANSPOSE"):
        return _normalizer_after(block, readers[0])
    return readers[0].op == "DEPTHWISE_CONV2D" and _is_pointwise(block, readers[0])


def _joined(build: TosaBuilder, layer: Operator, rescale: Operator) -> str | None:
    block, source = build.block, layer.inputs[0]
    if reshape := only_source(block, source, "RESHAPE"):
        source = reshape.inputs[0]
    gains, biases = array(build, layer.inputs[1]).ravel(), array(build, layer.inputs[2])
    biases, (zero_point,) = np.broadcast_to(biases, gains.shape), block.values(layer.inputs[3])
    transpose = only_source(block, source, "TRANSPOSE")
    planes = transpose and _planes_of(block, transpose)
    if transpose and planes and len(gains) % planes == 0 and len(gains) > planes:
        source = transpose.inputs[0]
    else:
        transpose = None
    if (unsigned := only_source(block, source, "RESCALE")) and _drops_sign(block, unsigned):
        # Vela reads unsigned codes itself, if the zero point after the conversion is 0.
        biases, zero_point = biases - zero_point * gains.astype(np.int32), 0
        shape = build.shape(source) if transpose else build.shape(layer.inputs[0])
        points = (build.constant([value], "int8") for value in (-128, 0))
        source = build.again(
            unsigned, [build.reshape(unsigned.inputs[0], shape), *unsigned.inputs[1:3], *points], shape
        )
    elif not transpose:
        return None
    if not transpose:
        parameters = layer.inputs[1], build.constant(biases, "int32"), build.constant([0], "int8"), layer.inputs[4]
        return build.again(rescale, [build.again(layer, [source, *parameters]), *rescale.inputs[1:]])
    sums = _interleaved(build, source, gains, biases, zero_point)
    return build.reshape(
        build.again(rescale, [sums, *rescale.inputs[1:]], build.shape(sums)), build.shape(rescale.output)
    )


def _widened(build: TosaBuilder, conversion: Operator) -> str | None:
    shape = build.shape(conversion.output)
    if shape[-1] >= _LANES // 2 or math.prod(shape) % _LANES:
        return None
    rows = math.gcd(math.prod(shape) // _LANES, shape[1]) if len(shape) > 1 else 1
    wide = 1, rows, math.prod(shape) // _LANES // rows, _LANES
    result = build.again(conversion, [build.reshape(conversion.inputs[0], wide), *conversion.inputs[1:]], wide)
    return build.reshape(result, shape)


class TransposingConvolution(TosaPass):
    """Turns an image of up to four planes into channels-last with a convolution whose weights are 0 and 1.

    The U85 takes about eight cycles to transpose each pixel, and the convolution less than one. Its weights cost some
    flash. An `interface` with `layout: channels-last` needs neither.
    """

    name = "transposing-convolution"
    targets = ("ethos-u",)
    searched = True
    after = ("input-layer",)  # it takes the transposes that are left

    def replacement(self, build: TosaBuilder, operator: Operator) -> str | None:
        if operator.op != "TRANSPOSE" or not (planes := _planes_of(build.block, operator)):
            return None
        shape = build.shape(operator.output)
        if (count := math.gcd(math.prod(shape) // planes, _PIXELS)) == 1:
            return None
        ones = np.ones(count * planes, np.int32)
        sums = _interleaved(build, operator.inputs[0], ones, 0 * ones, 0)
        scale = build.constant([1 << _SHIFT], "int32"), build.constant([_SHIFT], "int8")
        operands = [sums, *scale, build.constant([0], "int32"), build.constant([0], "int8")]
        mode = {"scale32": True, "rounding_mode": ts.RoundingMode.SINGLE_ROUND, "per_channel": False}
        codes = build(
            "RESCALE", operands, build.shape(sums), "int8", **mode, input_unsigned=False, output_unsigned=False
        )
        return build.reshape(codes, shape)


def _planes_of(block: Block, transpose: Operator) -> int | None:
    """Counts the planes that a transpose interleaves, if that is what it does and they are few."""
    source, rank = block.tensors[transpose.inputs[0]], len(transpose.attributes["perms"])
    if source.dtype != "int8" or rank < 3 or list(transpose.attributes["perms"]) != [0, *range(2, rank), 1]:
        return None
    batch, planes, *sizes = source.shape
    return planes if batch == 1 and 1 < planes <= _MOST_PLANES and 1 < math.prod(sizes) < 8 * _LONGEST_AXIS else None


def _interleaved(build: TosaBuilder, source: str, gains: Array, biases: Array, zero_point: int) -> str:
    """Builds a depthwise layer's sums over several pixels at a time, with a gain and a bias for each channel."""
    _, planes, *sizes = build.shape(source)
    count, channels = len(gains) // planes, np.arange(len(gains))
    columns = math.prod(sizes) // count
    weights = np.zeros((len(gains), planes, 1, count), np.int8)
    weights[channels, channels % planes, 0, channels // planes] = gains
    operands = [
        build.reshape(source, (1, planes, columns, count)),
        build.constant(weights, "int8"),
        build.constant(biases, "int32"),
        *(build.constant([value], "int8") for value in (zero_point, 0)),
    ]
    window = {"pad": [0, 0, 0, 0], "stride": [1, 1], "dilation": [1, 1]}
    return build(
        "CONV2D", operands, (1, 1, columns, len(gains)), "int32", **window, local_bound=False, acc_type=ts.DType.INT32
    )
