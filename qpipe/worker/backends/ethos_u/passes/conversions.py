"""Makes a conversion between 8 and 16 bits cheaper on the NPU."""

import math

import numpy as np
import tosa_serializer as ts

from qpipe.worker.backends.tosa.builder import TosaBuilder
from qpipe.worker.backends.tosa.graph import Operator
from qpipe.worker.backends.tosa.rewriting import TosaPass

_SHIFT = 30
_FEWEST_ELEMENTS = 256


class ElementwiseConversion(TosaPass):
    """Converts a tensor between 8 and 16 bits by multiplying it by one.

    The product's own rescale does the conversion. Vela gives a rescale that stands alone to the pooling unit, which
    takes several times as long.
    """

    name = "elementwise-conversion"
    targets = ("ethos-u",)

    def replacement(self, build: TosaBuilder, operator: Operator) -> str | None:
        if operator.op != "RESCALE":
            return None
        source, multiplier, shift, before, after = operator.inputs
        shape, given = build.shape(source), operator.attributes
        is_plain = not (given["per_channel"] or given["input_unsigned"] or given["output_unsigned"])
        if not is_plain or {build.dtype(source), build.dtype(operator.output)} != {"int8", "int16"}:
            return None
        if math.prod(shape) < _FEWEST_ELEMENTS:
            return None
        zero = build.constant([0], "int32")
        exact = {**given, "scale32": True, "rounding_mode": ts.RoundingMode.SINGLE_ROUND}
        unit = build.constant([1 << _SHIFT], "int32"), build.constant([_SHIFT], "int8")
        one = build.constant(np.ones([1] * len(shape)), build.dtype(source))
        operands = [
            build("RESCALE", [x, *unit, point, zero], build.shape(x), "int32", **exact)
            for x, point in ((source, before), (one, build.constant([0], build.dtype(source))))
        ]
        product = build("MUL", [*operands, build.constant([0], "int8")], shape, "int32")
        return build.again(operator, [product, multiplier, shift, zero, after])
