"""Quantized layers as TOSA operators, spelled as ExecuTorch spells them."""

import math
from dataclasses import dataclass, replace

import numpy as np
import tosa_serializer as ts

from qpipe.worker.backends.tosa.builder import PROPAGATE, TosaBuilder
from qpipe.worker.backends.tosa.graph import SHAPE, Block, Graph, TosaTensor


@dataclass(frozen=True)
class Value:
    name: str
    shape: tuple
    zero: int = 0


class Layers:
    """Scales are chosen to keep a uniform input spread over most of the codes, without saturating."""

    def __init__(self, seed=0, dtype="int8", weights="dense"):
        self.random, self.dtype, self.weights = np.random.default_rng(seed), dtype, weights
        self.is_wide, self.limits = dtype == "int16", np.iinfo(dtype)
        self.build, self.inputs = TosaBuilder(Block("main", (), (), (), {}), "t"), []

    def graph(self, *outputs):
        block = Block("main", tuple(self.inputs), (), tuple(self.build.operators), self.build.tensors)
        return Graph((block.giving([x.name for x in outputs]),))

    def zero_point(self):
        return 0 if self.is_wide else int(self.random.integers(-40, 40))

    def input(self, *shape, dtype=None):
        self.inputs.append(name := f"input_{len(self.inputs)}")
        self.build.tensors[name] = TosaTensor(name, shape, dtype or self.dtype)
        return Value(name, shape, 0 if dtype else self.zero_point())

    def codes(self, *shape):
        return self.build.constant(self.random.integers(self.limits.min, self.limits.max, shape), self.dtype)

    def constant(self, *shape):
        return Value(self.codes(*shape), shape, self.zero_point())

    def _zero(self, x):
        return self.build.constant([x.zero], self.build.dtype(x.name))

    def _op(self, op, inputs, shape, dtype=None, zero=0, **attributes):
        names = [x.name if isinstance(x, Value) else x for x in inputs]
        return Value(self.build(op, names, shape, dtype or self.dtype, **attributes), tuple(map(int, shape)), zero)

    def _moved(self, x, name):
        return Value(name, self.build.shape(name), x.zero)

    def rescale(self, x, scale, dtype=None, zero=None, unsigned=(False, False)):
        dtype, is_short = dtype or self.dtype, self.build.dtype(x.name) == "int48"
        if zero is None:
            zero = 0 if dtype == "int32" else self.zero_point()
        bits, (fractions, exponents) = 15 if is_short else 31, np.frexp(np.atleast_1d(scale))
        multipliers = self.build.constant((fractions * 2**bits).astype(int), "int16" if is_short else "int32")
        shifts = self.build.constant(bits - exponents, "int8")
        return self._op(
            "RESCALE",
            [x, multipliers, shifts, self._zero(x), self.build.constant([zero], dtype)],
            x.shape,
            dtype,
            zero,
            scale32=not is_short,
            rounding_mode=ts.RoundingMode.SINGLE_ROUND,
            per_channel=np.size(scale) > 1,
            input_unsigned=unsigned[0],
            output_unsigned=unsigned[1],
        )

    def _kernel(self, shape):
        most = 7 if self.weights == "4-bit" else 127
        values = self.random.integers(-most, most + 1, shape)
        if self.weights == "ternary":
            values = values % 3 - 1
        if self.weights == "2:4":
            values[..., (np.arange(shape[-1]) + self.random.integers(4)) % 4 < 2] = 0
        return self.build.constant(values, "int4" if most == 7 else "int8"), values

    def _weighted(self, op, x, kernel_shape, shape, per_channel, **attributes):
        (kernel, values), channels = self._kernel(kernel_shape), shape[-1]
        accumulator = "int48" if self.is_wide else "int32"
        bias = self.build.constant(self.random.integers(-2000, 2000, channels), accumulator)
        operands = [x, kernel, bias, self._zero(x), self.build.constant([0], self.build.dtype(kernel))]
        attributes |= {"local_bound": False, "acc_type": ts.DType.__members__[accumulator.upper()]}
        sums = self._op(op, operands, shape, accumulator, **attributes)
        gain = math.sqrt(np.square(values).sum() / channels + 1)
        return self.rescale(sums, self.random.uniform(0.5, 1.1, channels if per_channel else 1) / gain)

    @staticmethod
    def _slide(sizes, kernel, stride, padding, dilation=(1, 1, 1)):
        """The output's sizes, and padding that the windows fit exactly."""
        outputs, pads = [], []
        for size, width, step, pad, spacing in zip(sizes, kernel, stride, padding, dilation, strict=False):
            reach = size + 2 * pad - (width - 1) * spacing - 1
            if reach < 0 or reach % step > pad:
                raise ValueError("the windows do not fit")
            outputs.append(reach // step + 1)
            pads += [pad, pad - reach % step]
        return outputs, pads

    def conv(
        self, x, channels, kernel=(1, 1), stride=(1, 1, 1), padding=(0, 0, 0), dilation=(1, 1, 1), per_channel=True
    ):
        sizes, pad = self._slide(x.shape[1:-1], kernel, stride, padding, dilation)
        attributes = {"pad": pad, "stride": stride[: len(sizes)], "dilation": dilation[: len(sizes)]}
        shapes = (channels, *kernel, x.shape[-1]), (x.shape[0], *sizes, channels)
        return self._weighted(f"CONV{len(sizes)}D", x, *shapes, per_channel, **attributes)

    def depthwise(self, x, multiplier, kernel, stride=(1, 1), padding=(0, 0), dilation=(1, 1), per_channel=True):
        sizes, pad = self._slide(x.shape[1:3], kernel, stride, padding, dilation)
        shapes = (*kernel, x.shape[3], multiplier), (x.shape[0], *sizes, x.shape[3] * multiplier)
        return self._weighted("DEPTHWISE_CONV2D", x, *shapes, per_channel, pad=pad, stride=stride, dilation=dilation)

    def transposed_conv(self, x, channels, kernel=(2, 2), stride=(2, 2), out_pad=(0, 0, 0, 0), per_channel=True):
        sizes = [(x.shape[1 + at] - 1) * stride[at] + kernel[at] + sum(out_pad[2 * at : 2 * at + 2]) for at in (0, 1)]
        if min(sizes) < 1:
            raise ValueError("nothing is left")
        shapes = (channels, *kernel, x.shape[3]), (x.shape[0], *sizes, channels)
        return self._weighted("TRANSPOSE_CONV2D", x, *shapes, per_channel, out_pad=out_pad, stride=stride)

    def pool(self, x, kind, kernel, stride=(1, 1), padding=(0, 0)):
        sizes, pad = self._slide(x.shape[1:3], kernel, stride, padding)
        shape, window = (x.shape[0], *sizes, x.shape[3]), {"kernel": kernel, "stride": stride, "pad": pad}
        if kind == "MAX":
            return self._op("MAX_POOL2D", [x], shape, zero=x.zero, **window, nan_mode=PROPAGATE)
        operands = [x, self._zero(x), self._zero(x)]
        return self._op("AVG_POOL2D", operands, shape, zero=x.zero, **window, acc_type=ts.DType.INT32)

    def binary(self, op, x, y, ratio=None):
        """`ratio` is of the second operand's scale to the first's."""
        shape, ratio = np.broadcast_shapes(x.shape, y.shape), ratio or self.random.uniform(0.3, 1)
        if op == "MUL":
            wide = [self.rescale(value, 1, "int32") for value in (x, y)]
            product = self._op(op, [*wide, self.build.constant([0], "int8")], shape, "int32")
            return self.rescale(product, self.random.uniform(1, 2) / self.limits.max)
        headroom = 1 if op not in ("ADD", "SUB") else 1 << 11 if self.is_wide else 1 << 19
        wide = [self.rescale(x, headroom, "int32"), self.rescale(y, headroom * ratio, "int32")]
        if op in ("GREATER", "GREATER_EQUAL", "EQUAL"):
            return self._op(op, wide, shape, "bool")
        result = self._op(op, wide, shape, "int32", **({} if op in ("ADD", "SUB") else {"nan_mode": PROPAGATE}))
        return self.rescale(result, self.random.uniform(0.6, 1.1) / headroom)

    def select(self, condition, x, y):
        return self._op(
            "SELECT", [condition, x, y], np.broadcast_shapes(condition.shape, x.shape, y.shape), zero=x.zero
        )

    def cast(self, x, dtype):
        return self._op("CAST", [x], x.shape, dtype)

    def integers(self, op, x, operand=None, **attributes):
        """An operator on 32-bit integers, with a constant as its second operand."""
        operands = [self.cast(x, "int32"), *([] if operand is None else [self.build.constant(operand, "int32")])]
        return self.rescale(self._op(op, operands, x.shape, "int32", **attributes), 0.7)

    def absolute(self, x):
        return self.rescale(self._op("ABS", [self.rescale(x, 1, "int32")], x.shape, "int32"), 1.3)

    def negate(self, x):
        return self._op("NEGATE", [x, self._zero(x), self._zero(x)], x.shape, zero=x.zero)

    def relu(self, x):
        return self._moved(x, self.build.clamp(x.name, x.zero, self.limits.max))

    def table(self, x):
        if not self.is_wide:
            return self._op("TABLE", [x, self.codes(256)], x.shape, zero=self.zero_point())
        curve = 30000 * np.sin(np.linspace(0, self.random.uniform(3, 30), 513))
        fine = self._op("TABLE", [x, self.build.constant(curve.astype(int), "int16")], x.shape, "int32")
        return self.rescale(fine, 1 / 128)

    def reduce(self, op, x, axis):
        shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        if op != "SUM":
            return self._op(f"REDUCE_{op}", [x], shape, zero=x.zero, axis=axis, nan_mode=PROPAGATE)
        sums = self._op("REDUCE_SUM", [self.rescale(x, 1, "int32")], shape, "int32", axis=axis)
        return self.rescale(sums, 0.9 / x.shape[axis] ** 0.7)

    def argmax(self, x, axis):
        return self._op("ARGMAX", [x], np.delete(x.shape, axis), "int32", axis=axis, nan_mode=PROPAGATE)

    def matmul(self, x, y):
        shape, accumulator = (*x.shape[:2], y.shape[2]), "int48" if self.is_wide else "int32"
        sums = self._op("MATMUL", [x, y, self._zero(x), self._zero(y)], shape, accumulator)
        return self.rescale(sums, 1.7 / self.limits.max / math.sqrt(x.shape[2]))

    def resize(self, x, sizes, bilinear=False, align_corners=False):
        scale, offset, border = [], [], []
        for old, new in zip(x.shape[1:3], sizes, strict=True):
            aligned = align_corners and min(old, new) > 1
            up, down = (new - 1, old - 1) if aligned else (new, old)
            up, down = up // math.gcd(up, down), down // math.gcd(up, down)
            scale += [2 * up, 2 * down]
            offset.append(0 if aligned else down - up)
            border.append(2 * down * (new - 1) - 2 * up * (old - 1) + offset[-1])
        operands = [x, *(self.build.constant(values, SHAPE) for values in (scale, offset, border))]
        shape = (x.shape[0], *sizes, x.shape[3])
        if not bilinear:
            return self._op("RESIZE", operands, shape, zero=x.zero, mode=ts.ResizeMode.NEAREST)
        sums = self._op("RESIZE", operands, shape, "int48" if self.is_wide else "int32", mode=ts.ResizeMode.BILINEAR)
        return replace(self.rescale(sums, 1 / (scale[0] * scale[2]), zero=0), zero=x.zero)

    def reshape(self, x, *shape):
        return self._moved(x, self.build.reshape(x.name, shape))

    def transpose(self, x, *order):
        return self._moved(x, self.build.transpose(x.name, order))

    def slice(self, x, start, shape):
        return self._moved(x, self.build.slice(x.name, start, shape))

    def concat(self, axis, *values):
        return self._moved(values[0], self.build.concat([x.name for x in values], axis))

    def pad(self, x, *padding):
        shape = np.add(x.shape, np.reshape(padding, (-1, 2)).sum(1))
        return self._op("PAD", [x, self.build.constant(padding, SHAPE), self._zero(x)], shape, zero=x.zero)

    def tile(self, x, *times):
        return self._op("TILE", [x, self.build.constant(times, SHAPE)], np.multiply(x.shape, times), zero=x.zero)

    def reverse(self, x, axis):
        return self._op("REVERSE", [x], x.shape, zero=x.zero, axis=axis)

    def indices(self, rows):
        return Value(self.build.constant(rows, "int32"), np.shape(rows))

    def gather(self, x, indices):
        return self._op("GATHER", [x, indices], (*indices.shape, x.shape[2]), zero=x.zero)

    def scatter(self, x, indices, rows):
        return self._op("SCATTER", [x, indices, rows], x.shape, zero=x.zero)
