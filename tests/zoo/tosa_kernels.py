"""TOSA graphs that between them have every kernel of the standalone runtime. Each layer is an output."""

import numpy as np
import tosa_serializer as ts

from qpipe.worker.backends.tosa.builder import PROPAGATE
from qpipe.worker.backends.tosa.graph import SHAPE
from tests.zoo.tosa_layers import Layers


def codes(dtype):
    f = Layers(1, dtype)
    x, y = f.input(2, 5, 7, 3), f.input(2, 5, 7, 3)
    rows, picks = f.reshape(x, 2, 35, 3), f.indices([[4, 0, 34], [7, 9, 8]])
    return f.graph(
        f.conv(x, 5, (3, 2), (2, 1), (1, 1), (1, 2)),
        f.conv(x, 4),
        f.conv(f.reshape(x, 1, 2, 5, 7, 3), 2, (2, 3, 3), padding=(1, 1, 0)),
        f.depthwise(x, 2, (3, 3), (1, 2), (1, 1)),
        f.transposed_conv(x, 2, (3, 2), (2, 3), (-1, 1, 0, 1)),
        *(f.pool(x, kind, (3, 3), (2, 2), (1, 1)) for kind in ("MAX", "AVG")),
        f.pool(x, "AVG", (5, 7)),
        *(f.resize(x, (8, 5), bilinear) for bilinear in (False, True)),
        f.matmul(rows, f.transpose(f.reshape(y, 2, 35, 3), 0, 2, 1)),
        *(f.reduce(op, x, 2) for op in ("SUM", "MAX", "MIN")),
        f.argmax(x, 1),
        *(f.binary(op, x, y) for op in ("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM")),
        *(f.select(f.binary(op, x, y), x, y) for op in ("GREATER", "GREATER_EQUAL", "EQUAL")),
        *(layer(x) for layer in (f.table, f.relu, f.negate, f.absolute)),
        f.gather(rows, picks),
        f.scatter(rows, picks, f.input(2, 3, 3)),
        f.concat(2, x, f.reverse(y, 1)),
        f.pad(x, 0, 0, 1, 2, 0, 1, 0, 0),
        f.tile(x, 1, 2, 1, 3),
    )


def integers():
    f = Layers(2)
    x, y = (f.cast(f.input(3, 11), "int32") for _ in range(2))
    places = f.build.constant(np.arange(33).reshape(3, 11) % 32, "int32")
    odd = f._op("BITWISE_OR", [y, f.build.constant([[1]], "int32")], x.shape, "int32")
    above, below = (f._op("GREATER", pair, x.shape, "bool") for pair in ((x, y), (y, places)))

    def op(name, *operands, dtype="int32", **attributes):
        return f._op(name, operands, x.shape, dtype, **attributes)

    return f.graph(
        *(op(f"BITWISE_{name}", x, y) for name in ("AND", "XOR")),
        *(op(name, x) for name in ("BITWISE_NOT", "CLZ")),
        *(op(f"LOGICAL_{name}_SHIFT", x, places) for name in ("LEFT", "RIGHT")),
        *(op("ARITHMETIC_RIGHT_SHIFT", x, places, round=rounds) for rounds in (False, True)),
        op("INTDIV", x, odd),
        op("MUL", x, y, f.build.constant([3], "int8")),
        op("NEGATE", x, f._zero(x), f._zero(x)),
        *(op(f"LOGICAL_{name}", above, below, dtype="bool") for name in ("AND", "OR", "XOR")),
        op("LOGICAL_NOT", above, dtype="bool"),
        *(f._op(f"REDUCE_{name}", [above], (1, 11), "bool", axis=0) for name in ("ALL", "ANY")),
        *(f.cast(x, dtype) for dtype in ("bool", "int16", "int64", "fp32")),
    )


def floats():
    f = Layers(3)
    x, y = (f.input(1, 5, 6, 3, dtype="fp32") for _ in range(2))

    def constant(*shape):
        return f.build.constant(f.random.standard_normal(shape, np.float32), "fp32")

    def op(name, *operands, shape=x.shape, dtype="fp32", **attributes):
        return f._op(name, operands, shape, dtype, **attributes)

    zero, sums = f._zero(x), {"local_bound": False, "acc_type": ts.DType.FP32}
    positive = op("ADD", op("ABS", x), f.build.constant(np.full((1, 1, 1, 1), 0.25, np.float32), "fp32"))
    window, halved = {"kernel": (3, 2), "stride": (2, 2), "pad": (1, 1, 0, 0)}, (1, 3, 3, 3)
    same = {"pad": (1, 1, 1, 1), "stride": (1, 1), "dilation": (1, 1), **sums}
    low, high = (list(np.float32(bound).tobytes()) for bound in (-0.5, np.inf))
    doubling = [f.build.constant(values, SHAPE) for values in ((4, 2, 4, 2), (-1, -1), (1, 1))]
    rows = f.reshape(x, 1, 30, 3)
    return f.graph(
        op("CONV2D", x, constant(3, 3, 3, 3), constant(3), zero, zero, **same),
        op("DEPTHWISE_CONV2D", x, constant(3, 3, 3, 1), constant(3), zero, zero, **same),
        op("MATMUL", rows, constant(1, 3, 4), zero, zero, shape=(1, 30, 4)),
        op("MAX_POOL2D", x, shape=halved, **window, nan_mode=PROPAGATE),
        op("AVG_POOL2D", x, zero, zero, shape=halved, **window, acc_type=ts.DType.FP32),
        *(
            op("RESIZE", x, *doubling, shape=(1, 10, 12, 3), mode=x_)
            for x_ in (ts.ResizeMode.NEAREST, ts.ResizeMode.BILINEAR)
        ),
        *(op(f"REDUCE_{name}", x, shape=(1, 5, 1, 3), axis=2) for name in ("SUM", "PRODUCT")),
        *(op(f"REDUCE_{name}", x, shape=(1, 5, 1, 3), axis=2, nan_mode=PROPAGATE) for name in ("MAX", "MIN")),
        f.argmax(x, 3),
        *(op(name, x) for name in ("CEIL", "COS", "ERF", "EXP", "FLOOR", "SIGMOID", "SIN", "TANH")),
        *(op(name, positive) for name in ("LOG", "RECIPROCAL", "RSQRT")),
        *(op("POW", positive, y), op("SUB", x, y), op("MUL", x, y, f.build.constant([0], "int8"))),
        *(op(name, x, y, nan_mode=PROPAGATE) for name in ("MAXIMUM", "MINIMUM")),
        op("NEGATE", x, zero, zero),
        op("CLAMP", x, min_val=low, max_val=high, nan_mode=PROPAGATE),
        op("SELECT", op("GREATER", x, y, dtype="bool"), x, constant(1, 1, 1, 3)),
        *(f.cast(x, dtype) for dtype in ("int8", "int32")),
    )


GRAPHS = {"int8": lambda: codes("int8"), "int16": lambda: codes("int16"), "int32": integers, "float": floats}
