"""A convolution that turns the planes of a picture into pixels.

The NPU transposes a few bytes at a time. Seen as channels-last, a picture of three planes is three rows, and a
convolution over all of them can put each value wherever it likes.
"""

import math

import numpy as np
import tosa_serializer as ts

from qpipe.worker.backends.tosa.builder import TosaBuilder
from qpipe.worker.backends.tosa.graph import Array, Block, Operator

_MOST_PLANES = 4
_LONGEST_AXIS = 1 << 16


def planes_of(block: Block, transpose: Operator) -> int | None:
    """How many planes it interleaves, if that is what it does and they are few."""
    source, rank = block.tensors[transpose.inputs[0]], len(transpose.attributes["perms"])
    if source.dtype != "int8" or rank < 3 or list(transpose.attributes["perms"]) != [0, *range(2, rank), 1]:
        return None
    batch, planes, *sizes = source.shape
    return planes if batch == 1 and 1 < planes <= _MOST_PLANES and 1 < math.prod(sizes) < 8 * _LONGEST_AXIS else None


def interleaved(build: TosaBuilder, source: str, gains: Array, biases: Array, zero_point: int) -> str:
    """The sums of a depthwise layer over several pixels at a time, with a gain and a bias for each of its channels."""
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
