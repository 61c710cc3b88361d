"""Recognizes the calls that are integer window layers, and brings them into as few forms as it can."""

import math
from dataclasses import replace

import numpy as np

from qpipe.worker.backends.standalone.expressions import Anchor, Elementwise, Expression
from qpipe.worker.backends.standalone.kernels import anchors, elementwise
from qpipe.worker.backends.standalone.kernels.windows.layer import SlidingAxis, WindowLayer
from qpipe.worker.backends.standalone.kernels.windows.requantization import Requantization
from qpipe.worker.backends.standalone.schedule import Call
from qpipe.worker.backends.standalone.views import View
from qpipe.worker.backends.tosa.graph import Array

_CODES = ("int8", "int16")


def match(call: Call) -> WindowLayer | None:
    value, destination = call.value, call.destination
    if destination.dtype not in (*_CODES, "int32") or not destination.is_whole:
        return None
    if isinstance(value, Anchor):
        layer = _pool(value, destination)
    else:
        layer = _weighted(value, destination) if destination.dtype in _CODES else _bare_sums(value, destination)
    # A kernel may read beyond its operand, which only the arena allows.
    is_usable = layer and layer.source.dtype in _CODES and layer.source.is_dense and not layer.source.buffer.is_constant
    return _canonical(layer) if layer and is_usable else None


def _pool(anchor: Anchor, destination: View) -> WindowLayer | None:
    if anchor.op not in ("AVG_POOL2D", "MAX_POOL2D"):
        return None
    (source, *zero_points), kernel = anchor.operands, anchor.operator.attributes["kernel"]
    layer = _layer(anchor, source, destination, np.ones((source.shape[3], *kernel, 1), np.int64), 0)
    if anchor.op == "MAX_POOL2D":
        return replace(layer, kind="max")
    if layer.y.is_padded or layer.x.is_padded:  # the divisor then varies
        return None
    (input_zero, zero), limits = (_values(x).item() for x in zero_points), np.iinfo(source.dtype)
    scale = anchors.reciprocal(math.prod(kernel))
    return _requantized(replace(layer, filling=input_zero), 0, *scale, zero, [limits.min, limits.max])


def _weighted(value: Expression, destination: View) -> WindowLayer | None:
    limits, clamps = np.iinfo(destination.dtype), list[list[int | float]]()
    while isinstance(value, Elementwise) and value.op == "CLAMP":
        clamps.insert(0, elementwise.clamp_bounds(value))
        value = value.operands[0]
    if not (isinstance(value, Elementwise) and value.op == "RESCALE" and elementwise.is_signed(value)):
        return None
    sums, *constants = value.operands
    if isinstance(sums, Elementwise) and sums.op == "BIAS":
        sums, bias = sums.operands
    else:
        bias = View.constant("bias", "int32", np.zeros(1))
    if (
        not isinstance(sums, Anchor)
        or not _are_constant(bias, *constants)
        or not (layer := _product(sums, destination))
    ):
        return None
    bounds = np.array([limits.min, limits.max])
    for low, high in clamps:
        bounds = np.clip(bounds, low, high)
    biases, multipliers, shifts, _, zero = (_last_axis(x) for x in (bias, *constants))
    more = 0 if value.attributes["scale32"] else 16
    numbers = biases, multipliers << more, shifts + more, int(zero[0]), bounds.tolist()
    return _requantized(layer, *numbers, rounds_twice=elementwise.rounds_twice(value))


def _bare_sums(value: Expression, destination: View) -> WindowLayer | None:
    if isinstance(value, Elementwise) and value.op == "CAST":
        value = value.operands[0]
    if not (isinstance(value, Elementwise) and value.op == "BIAS" and _are_constant(value.operands[1])):
        return None
    (sums, bias), limits = value.operands, np.iinfo(np.int32)
    layer = _product(sums, destination) if isinstance(sums, Anchor) else None
    if not layer or layer.kind != "conv":
        return None
    return _requantized(layer, _last_axis(bias), 0, 33, 0, [limits.min, limits.max])


def _product(anchor: Anchor, destination: View) -> WindowLayer | None:
    """Describes a convolution, or a product with a constant matrix, but for what becomes of its sums."""
    if anchor.op == "MATMUL" and isinstance(anchor.term, Elementwise):
        rows, matrix, *_ = operands = anchor.term.operands
        if (
            not (isinstance(rows, View) and isinstance(matrix, View) and _are_constant(matrix))
            or matrix.strides[0]
            or matrix.dtype != "int8"
        ):
            return None
        batch, count, _, depth = rows.shape
        source, weights = (
            rows.sliced([0] * 4, (batch, count, 1, depth)),
            _values(matrix.sliced([0] * 4, (1, 1, *matrix.shape[2:]))),
        )
        weights = weights.reshape(-1, 1, 1, depth)
    elif anchor.op in ("CONV2D", "DEPTHWISE_CONV2D") and anchor.operands and _are_constant(anchor.operands[1]):
        source, kernel, *_ = operands = anchor.operands
        weights = _values(kernel)
        if anchor.op == "DEPTHWISE_CONV2D":
            if min(kernel.shape[2:]) > 1:  # several outputs for each of several channels
                return None
            weights = weights.reshape(*kernel.shape[:2], 1, -1).transpose(3, 0, 1, 2)
    else:
        return None
    input_zero, weight_zero = (int(_last_axis(x)[0]) for x in operands[2:])
    return None if weight_zero else _layer(anchor, source, destination, weights, input_zero)


def _layer(anchor: Anchor, source: View, destination: View, weights: Array, filling: int) -> WindowLayer:
    given = {"stride": (1, 1), "dilation": (1, 1), "pad": (0,) * 4, **anchor.operator.attributes}
    results = source.shape if anchor.op == "MATMUL" else destination.shape

    def axis(at: int) -> SlidingAxis:
        outputs, kernel = results[1 + at], weights.shape[1 + at]
        stride, dilation = given["stride"][at] if outputs > 1 else 1, given["dilation"][at] if kernel > 1 else 1
        return SlidingAxis(source.shape[1 + at], outputs, kernel, stride, dilation, given["pad"][2 * at])

    (images, *_, channels), is_dense = source.shape, weights.shape[3] == source.shape[3]
    sizes = images, axis(0), axis(1), channels, len(weights)
    return WindowLayer("conv" if is_dense else "depthwise", source, destination, *sizes, filling, weights, None)


def _requantized(
    layer: WindowLayer,
    bias: Array | int,
    multipliers: Array | int,
    shifts: Array | int,
    zero: int,
    bounds: list[int],
    *,
    rounds_twice: bool = False,
) -> WindowLayer:
    weights, count = layer.weights, layer.output_channels
    top, flat = 1 << 8 * layer.input_size - 1, weights.reshape(count, -1)
    positive, negative = np.maximum(flat, 0).sum(1), np.minimum(flat, 0).sum(1)
    bias = bias - layer.filling * (positive + negative)
    least, most = bias - top * positive + (top - 1) * negative, bias + (top - 1) * positive - top * negative
    multipliers, shifts = (np.broadcast_to(x, count).astype(np.int64) for x in (multipliers, shifts))
    low, high = bounds
    found, is_constant = Requantization(bias, least, most, multipliers, shifts, zero, low, high, rounds_twice).settled()
    weights = np.where(is_constant[:, None, None, None], 0, weights)
    is_uniform = not any(map(np.ptp, (weights, found.bias, found.multipliers, found.shifts)))
    is_channelwise = weights.shape[3] == 1 and count == layer.channels
    is_a_sum = is_uniform and is_channelwise and not (layer.y.is_padded or layer.x.is_padded)
    is_a_sum &= layer.y.dilation == layer.x.dilation == 1 and not (found.keeps_sums or rounds_twice)
    return replace(layer, kind="sum" if is_a_sum else layer.kind, weights=weights, requantization=found)


def _canonical(layer: WindowLayer) -> WindowLayer:
    """Makes rows of the first axis that has any length, so that a 1-D layer slides along y."""
    y, x, count = layer.y, layer.x, layer.output_channels
    if layer.is_pointwise:
        rows = next((size for size in (layer.images, y.inputs, x.inputs) if size > 1), 1)
        columns = layer.images * y.inputs * x.inputs // rows
        return replace(layer, images=1, y=SlidingAxis(rows, rows), x=SlidingAxis(columns, columns))
    if y == SlidingAxis():
        return replace(layer, y=x, x=y, weights=layer.weights.swapaxes(1, 2))
    if layer.kind == "conv" and x.is_global:
        weights = layer.weights.reshape(count, y.kernel, 1, -1)
        return replace(layer, x=SlidingAxis(), channels=x.inputs * layer.channels, weights=weights)
    if layer.kind in ("sum", "max") and x.is_pointwise:
        return replace(layer, x=SlidingAxis(), channels=x.inputs * count, output_channels=x.inputs * count)
    return layer


def _are_constant(*values: Expression) -> bool:
    return all(isinstance(x, View) and x.buffer.is_constant for x in values)


def _values(constant: Expression) -> Array:
    assert isinstance(constant, View)
    return constant.values().astype(np.int64)


def _last_axis(constant: Expression) -> Array:
    """Gives the values of a constant that has been broadcast along all other axes."""
    assert isinstance(constant, View)
    return np.array(constant.values()[(0,) * (len(constant.shape) - 1)], np.int64)
