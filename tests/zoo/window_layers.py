"""Convolutions and pools whose sizes and numbers lie where kernels have their edges."""

import numpy as np
import tosa_serializer as ts

from tests.zoo.tosa_layers import Layers

CHANNELS = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 33)


class EdgeLayers(Layers):
    """Its weights have every width and reach its ends, and its scales go from saturating to dead."""

    def zero_point(self):
        return 0 if self.is_wide else int(self.random.choice([-128, -128, 127, 0, 5, -77]))

    def _kernel(self, shape):
        top = int(self.random.choice([128, 128, 128, 32, 8, 2]))
        values = self.random.integers(-top, top, shape)
        if self.random.random() < 0.2:
            values = np.where(values < 0, -top, top - 1)
        if self.random.random() < 0.08:
            values[:] = top - 1
        return self.build.constant(values, "int8"), values

    def rescale(self, x, scale, dtype=None, zero=None, unsigned=(False, False)):
        if dtype is None and (draw := self.random.random()) < 0.4:
            scale = scale * 2.0 ** self.random.choice([0, 0, 5] if draw < 0.2 else [0, 0, -3, -16], np.shape(scale))
        elif dtype is None and draw > 0.85 and self.build.operators[-1].op == "CONV2D":
            return super().rescale(super().rescale(x, scale * 1000, "int32"), 0.001)
        return super().rescale(x, scale, dtype, zero, unsigned)

    def exact_conv(self, x, weights, bias, scale):
        """A pointwise convolution with just these numbers."""
        accumulator, count = "int48" if self.is_wide else "int32", len(weights)
        constants = (weights[:, None, None], "int8"), (np.broadcast_to(bias, count), accumulator)
        operands = [
            x,
            *(self.build.constant(*pair) for pair in constants),
            self._zero(x),
            self.build.constant([0], "int8"),
        ]
        window = {"pad": [0] * 4, "stride": [1, 1], "dilation": [1, 1], "local_bound": False}
        shape, acc_type = (*x.shape[:3], count), ts.DType.__members__[accumulator.upper()]
        return Layers.rescale(
            self, self._op("CONV2D", operands, shape, accumulator, **window, acc_type=acc_type), scale
        )


def clamped(f, draw, x):
    ends = (f.limits.min, 0, x.zero, -3, f.limits.max // 2, f.limits.max)
    return f._moved(x, f.build.clamp(x.name, *sorted(draw.sample(ends, 2))))


def window_on(f, draw, x, channels=None):
    """Adds some window that fits a tensor."""
    _, height, width, _ = x.shape
    while True:
        kind = draw.choice(["conv"] * 4 + ["depthwise"] * 3 + ["MAX", "AVG"])
        kernel = [draw.choice([1, 1, 2, 3, 3, 3, 5, size]) if size > 1 else 1 for size in (height, width)]
        stride, dilation = ([draw.choice(steps) for _ in kernel] for steps in ((1, 1, 1, 2, 3), (1, 1, 1, 1, 2)))
        padding = [draw.choice([0, size // 2, size // 2, size - 1]) * (kind != "AVG") for size in kernel]
        try:
            if kind in ("MAX", "AVG"):
                return f.pool(x, kind, kernel, stride, padding)
            if kind == "conv":
                y = f.conv(x, channels or draw.choice(CHANNELS), kernel, stride, padding, dilation, draw.random() < 0.8)
            else:
                y = f.depthwise(x, 1 if x.shape[3] > 1 else draw.choice(CHANNELS), kernel, stride, padding, dilation)
            return clamped(f, draw, y) if draw.random() < 0.3 else y
        except ValueError:
            continue


def random_layer(f, draw):
    sizes = draw.choice([(1, 1), (1, draw.randint(2, 35)), (draw.randint(2, 35), 1), *[None] * 3])
    sizes = sizes or (draw.randint(2, 7), draw.randint(2, 7))
    x = f.input(draw.choice([1, 1, 1, 2]), *sizes, draw.choice(CHANNELS))
    if draw.random() < 0.1:
        rows = f.reshape(x, 1, x.shape[0] * x.shape[1] * x.shape[2], x.shape[3])
        shape = 1, x.shape[3], draw.choice(CHANNELS)
        constant = f.constant(*shape)
        return f.matmul(rows, draw.choice([f.input(*shape), type(constant)(constant.name, shape)]))
    if draw.random() < 0.15:
        x = f.pad(x, 0, 0, *(draw.choice([0, 1, 4]) for _ in range(4)), 0, 0)
    return window_on(f, draw, x)


def random_network(f, draw):
    """Windows in a row, with residual connections, on an image or a sequence."""
    x = f.input(1, *draw.choice([(draw.randint(12, 24), draw.randint(6, 12)), (1, draw.randint(60, 150))]), 3)
    for _ in range(draw.randint(3, 6)):
        if (kind := draw.random()) < 0.3:
            kernel = [3 if size > 1 else 1 for size in x.shape[1:3]]
            padding = [size // 2 for size in kernel]
            inner = f.depthwise(f.conv(x, 12, kernel, padding=padding), 1, kernel, padding=padding)
            x = f.binary(draw.choice(["ADD", "MUL"]), x, f.conv(inner, x.shape[3]))
        else:
            x = f.table(x) if kind < 0.4 else window_on(f, draw, x, draw.choice([8, 13, 16]))
    return f.pool(x, draw.choice(["AVG", "MAX"]), x.shape[1:3]) if draw.random() < 0.5 else x
