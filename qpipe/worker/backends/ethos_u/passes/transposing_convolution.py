"""Transposes of a few planes, which a convolution does faster."""

import math

import numpy as np
import tosa_serializer as ts

from qpipe.worker.backends.ethos_u.passes import _planes
from qpipe.worker.backends.tosa.builder import TosaBuilder
from qpipe.worker.backends.tosa.graph import Operator
from qpipe.worker.backends.tosa.rewriting import TosaPass

_PIXELS = 16
_SHIFT = 30


class TransposingConvolution(TosaPass):
    """Turns a picture of up to four planes into channels-last with a convolution whose weights are 0 and 1.

    The U85 takes about eight cycles to transpose each pixel, and the convolution less than one. Its weights cost some
    flash. An `interface` with `layout: channels-last` needs neither.
    """

    name = "transposing-convolution"
    targets = ("ethos-u",)
    searched = True
    after = ("input-layer",)  # it takes the transposes that are left

    def replacement(self, build: TosaBuilder, operator: Operator) -> str | None:
        if operator.op != "TRANSPOSE" or not (planes := _planes.planes_of(build.block, operator)):
            return None
        shape = build.shape(operator.output)
        if (count := math.gcd(math.prod(shape) // planes, _PIXELS)) == 1:
            return None
        ones = np.ones(count * planes, np.int32)
        sums = _planes.interleaved(build, operator.inputs[0], ones, 0 * ones, 0)
        scale = build.constant([1 << _SHIFT], "int32"), build.constant([_SHIFT], "int8")
        operands = [sums, *scale, build.constant([0], "int32"), build.constant([0], "int8")]
        mode = {"scale32": True, "rounding_mode": ts.RoundingMode.SINGLE_ROUND, "per_channel": False}
        codes = build(
            "RESCALE", operands, build.shape(sums), "int8", **mode, input_unsigned=False, output_unsigned=False
        )
        return build.reshape(codes, shape)
