"""Asks Vela's encoder how far weights compress, without compiling anything."""

from typing import Any

import numpy as np
from ethosu.vela import api
from numpy.typing import NDArray

_MOST_WEIGHTS = 1 << 15
"""Of a larger tensor, only some channels are encoded."""
_BLOCK_DEPTH = 32


def encoded_bytes(codes: NDArray[Any], *, is_depthwise: bool) -> int:
    """Takes `[outputs, taps, inputs]`. The NPU and its blocks change the order of the weights, which matters little."""
    some = codes[:: max(min(codes.size // _MOST_WEIGHTS, len(codes) // _BLOCK_DEPTH), 1)]
    volume = np.ascontiguousarray(some[:, None], np.int16)
    is_thin = some.shape[2] <= 8 and not is_depthwise
    order = api.NpuBlockTraversal.PART_KERNEL_FIRST if is_thin else api.NpuBlockTraversal.DEPTH_FIRST
    encoded = api.npu_encode_weights(
        api.NpuAccelerator.Ethos_U55_128, volume, (1, 1), 8, _BLOCK_DEPTH, is_depthwise, order
    )
    return round(len(encoded) * len(codes) / len(some))
