"""Facts about CMSIS-NN's C code that both a check and a fix need."""

from collections.abc import Mapping, Sequence
from typing import Any


def row_convolution_is_unsafe(name: str, shapes: Mapping[str, Sequence[int]], options: Mapping[str, Any]) -> bool:
    """Whether a call reaches the MVE kernel for one row, with a geometry that the kernel gets wrong."""
    if name.removesuffix("_nhwc") not in ("quantized_conv2d", "quantized_depthwise_conv2d"):
        return False
    source, (_, kernel_height, kernel_width, kernel_channels) = shapes["input"], shapes["weight"]
    height, width, channels = source[1:] if name.endswith("_nhwc") else (*source[2:], source[1])
    stride, (padding_height, padding) = options["stride"][-1], options["padding"][:2]
    # A depthwise convolution of one channel is handed to the ordinary one.
    ordinary = channels == 1 and kernel_channels > 1 if "depthwise" in name else channels == kernel_channels
    pointwise = kernel_width == 1 and padding == padding_height == 0
    if not (ordinary and height == kernel_height == options["dilation"][-1] == 1) or pointwise or stride * channels % 4:
        return False
    fits = stride == 1 or ((width + 2 * padding - kernel_width) % stride == 0 and padding <= 1)
    return padding_height > 0 or not fits
