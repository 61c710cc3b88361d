"""Computes what kernels take from the temporary allocator: three portable ones, and Cortex-M's before ExecuTorch 1.4.

A run on the host would not show it all: that runtime has another kernel for the FFT, and sizes that vary need a bound.
Tests compare the other two with what that runtime takes.
"""

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from qpipe.facts.program import Instruction

_FFT_LINE_ON_THE_STACK = 128
_DEPTHWISE_BLOCK = 124
"""MVE's depthwise kernel gathers the windows of so many channels at a time."""
_REVERSED_ABOVE = 16
"""With more input channels, a transposed convolution may run as an ordinary one, on a reversed copy of its weights."""


def bytes_taken(call: "Instruction") -> int:
    return _KERNELS[call.op](call) if call.op in _KERNELS and call.tensors else 0


def _topk(call: "Instruction") -> int:
    """Counts a value and an index for each candidate."""
    return 16 * (call.reads[0].shape or [1])[int(call.options["dim"])]


def _fft(call: "Instruction") -> int:
    """Counts one line of the result, along any transformed axis but the last."""
    result = call.writes[0]
    longest = max((result.shape[axis] for axis in call.options["dim"][:-1]), default=0)
    return longest * result.bytes // max(result.elements, 1) if longest > _FFT_LINE_ON_THE_STACK else 0


def _bicubic(call: "Instruction") -> int:
    """Counts each result's span and weights for each resized axis, and a plane in between if both are resized."""
    source, result = call.reads[0], call.writes[0]
    varies, aligns = source.varies or result.varies, call.options["align_corners"]
    real = 8 if source.dtype == "float64" else 4
    weight, pixel = (2, 1) if source.dtype == "uint8" else (real, real)
    requests = []
    for size, count, key in zip(source.shape[2:], result.shape[2:], ("scales_h", "scales_w"), strict=True):
        if size == count and not varies:
            continue
        if aligns:
            ratio = (size - 1) / (count - 1) if count > 1 else 0
        else:
            ratio = 1 / call.options[key] if call.options[key] else size / count
        taps = 2 * math.ceil(2 * max(ratio, 1)) + 1
        weights = count * taps
        if varies:  # smaller sizes may have a greater ratio
            taps, weights = max(taps, 4 * size + 1), max(weights, (8 if aligns else 4) * max(size, count) + 3 * count)
        requests.append(16 * count + weight * weights + (8 * taps if source.dtype == "uint8" else 0))
    plane = pixel * source.shape[2] * result.shape[3] if len(requests) == 2 else 0
    return sum(size + -size % 8 for size in requests) + plane


def _scratch(call: "Instruction") -> int:
    """Bounds CMSIS-NN's buffers on every instruction set, since a program does not say which one it is for."""
    if "scratch" in call.tensors:
        return 0
    if call.name == "quantized_batch_matmul":
        return 4 * call.tensors["out"].shape[-1]
    count, height, width, depth = call.tensors["weight"].shape
    _, channels, _, columns = call.tensors["input"].shape
    if call.name == "quantized_depthwise_conv2d":
        # MVE hands one of a single channel to the ordinary kernel, with a copy of the weights.
        as_ordinary = _windows(height * width) + height * width * depth if channels == 1 else 0
        return max(as_ordinary, height * width * max(2 * channels, 4 * _DEPTHWISE_BLOCK) if channels == depth else 0)
    windows, (down, across) = _windows(height * width * channels), call.options["stride"]
    if call.name == "quantized_conv2d":
        return max(windows, (width + call.options["padding"][1] + 1) * channels)  # the second is for a single row
    if channels > _REVERSED_ABOVE and max(down, across) <= 2:
        return windows + _aligned(count * height * width * channels)
    return _aligned(4 * count * max(height, down) * ((columns - 1) * across + max(width, down, across)))


def _windows(elements: int) -> int:
    """Counts the four windows of bytes that MVE gathers, which is no less than the two of 16 bits elsewhere."""
    return 4 * _aligned(elements)


def _aligned(size: int) -> int:
    return size + -size % 16


_KERNELS = {
    "aten::topk.values": _topk,
    "aten::_fft_r2c.out": _fft,
    "aten::_upsample_bicubic2d_aa.out": _bicubic,
    **{f"cortex_m::quantized_{x}.out": _scratch for x in ("conv2d", "depthwise_conv2d", "transpose_conv2d")},
    "cortex_m::quantized_batch_matmul.out": _scratch,
}
