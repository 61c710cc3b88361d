"""Random TOSA graphs, each with a random NPU and random settings for Vela. A seed always gives the same."""

import math
import random
from dataclasses import dataclass, replace

from qpipe.worker.backends.tosa.graph import Graph
from tests.zoo.tosa_layers import Layers

FAMILIES = {"u55": (32, 64, 128, 256), "u65": (256, 512), "u85": (128, 256, 512, 1024, 2048)}
_SYSTEMS = {
    "u55": ("Ethos_U55_High_End_Embedded", ["Shared_Sram", "Sram_Only"]),
    "u65": ("Ethos_U65_High_End", ["Dedicated_Sram_384KB", "Shared_Sram", "Sram_Only"]),
    "u85": ("Ethos_U85_SYS_DRAM_Mid", ["Sram_Only", "Shared_Sram", "Dedicated_Sram_384KB"]),
}
_CHANNELS = (1, 2, 3, 4, 5, 8, 13, 16, 17, 24, 32, 40, 64, 100, 144)


def vela_flags(target, memory_mode=None, *more):
    system, modes = _SYSTEMS[target.split("-")[1]]
    return [
        *(f"--accelerator-config={target}", "--config=Arm/vela.ini", "--output-format=raw"),
        *(f"--system-config={system}", f"--memory-mode={memory_mode or modes[0]}", *more),
    ]


@dataclass(frozen=True)
class Draw:
    graph: Graph
    target: str
    flags: list


def draw(seed):
    rng = random.Random(seed)
    family = ("u55", "u85", "u65", "u85", "u55")[seed % 5]
    target = f"ethos-{family}-{rng.choice(FAMILIES[family])}"
    more = rng.choice([[], [], ["--optimise=Size"], [f"--arena-cache-size={rng.choice([2048, 8192, 32768])}"]])
    flags = vela_flags(target, rng.choice(_SYSTEMS[family][1]), *more)
    return Draw(Drawing(rng, family == "u85").graph(), target, flags)


class Drawing:
    def __init__(self, rng, is_u85):
        self.rng, self.is_u85 = rng, is_u85
        weights = rng.choice(["dense", "dense", "dense", "4-bit", "ternary", "2:4"])
        dtype = "int8" if weights == "4-bit" else rng.choice(["int8", "int8", "int16"])
        self.layers = Layers(rng.randrange(1 << 30), dtype, weights)
        self.largest = rng.choice([2_000, 10_000, 60_000])
        self.values = []

    def graph(self):
        rng, layers = self.rng, self.layers
        shape = [self.largest + 1]
        while math.prod(shape) > self.largest:
            sizes = (rng.choice([1, 2, 3, 4, 6, 7, 8, 12, 16, 25, 32, 48]) for _ in range(2))
            shape = [rng.choice([1, 1, 1, 1, 2, 3]), *sizes, rng.choice(_CHANNELS)][-rng.choice([2, 3, 4, 4, 4, 4]) :]
        x = layers.input(*shape)
        if not layers.is_wide and rng.random() < 0.1:
            x = layers.rescale(replace(x, zero=100), 1, unsigned=(True, False))
        self.values.append(x)
        for _ in range(rng.randint(2, 9)):
            self.values.append(self.step(self.values[-1]))
        outputs = list(dict.fromkeys([self.values[-1], *rng.sample(self.values[1:], rng.choice([0, 0, 0, 1]))]))
        if rng.random() < 0.05 and self.is_u85:
            outputs[0] = layers.argmax(outputs[0], self.axis(outputs[0]))
        elif rng.random() < 0.1 and not layers.is_wide:
            outputs[0] = layers.rescale(outputs[0], 1, zero=120, unsigned=(False, True))
        elif rng.random() < 0.4 and math.prod(outputs[0].shape[:-1]) <= 1024:
            outputs[0] = self.halves(outputs[0])
        return layers.graph(*outputs)

    def step(self, x, keeping=None):
        """Layers are drawn until one fits. `keeping` tells whether a shape will do."""
        kinds = [
            *[self.convolution] * 4,
            *[self.activation, self.binary, self.concat] * 3,
            *[self.transpose, self.reduction, self.pool, self.pad, self.slice] * 2,
            *(self.depthwise, self.transposed_conv, self.linear, self.matmul, self.resize),
            *(self.reshape, self.tile, self.reverse, self.integers),
            *((self.select, self.indexing, self.conv3d) if self.is_u85 else ()),
        ]
        while True:
            kind = self.rng.choice(kinds)
            if keeping and kind in (self.binary, self.concat, self.select):
                continue
            try:
                result = kind(x)
            except ValueError:
                continue
            if math.prod(result.shape) <= self.largest and (not keeping or keeping(result.shape)):
                return result

    def pair(self, *choices):
        first = self.rng.choice(choices)
        return first, first if self.rng.random() < 0.7 else self.rng.choice(choices)

    def image(self, x):
        if len(x.shape) == 4:
            return x
        return (
            self.layers.reshape(x, *self.rng.choice([(1, *x.shape), (x.shape[0], 1, *x.shape[1:])])[-4:])
            if len(x.shape) == 3
            else self.layers.reshape(x, 1, 1, *x.shape)
        )

    def axis(self, x):
        return self.rng.randrange(len(x.shape))

    def window(self):
        kernel = self.pair(1, 1, 2, 3, 3, 3, 5, 7, 9, 11)
        padding = [self.rng.choice([0, size // 2, size // 2]) for size in kernel]
        return kernel, self.pair(1, 1, 1, 1, 2, 2, 3), padding

    def convolution(self, x):
        rng, (kernel, stride, padding), dilation = self.rng, self.window(), self.pair(1, 1, 1, 1, 2, 3)
        if rng.random() < 0.1:
            stride = self.pair(4, 5)
            padding, dilation = (padding, dilation) if self.is_u85 else ((0, 0), (1, 1))
        return self.layers.conv(
            self.image(x), rng.choice(_CHANNELS), kernel, stride, padding, dilation, rng.random() < 0.8
        )

    def conv3d(self, x):
        x, kernel = self.image(x), (self.rng.choice([1, 2, 3]), *self.pair(1, 3))
        padding = [self.rng.choice([0, size // 2]) for size in kernel]
        result = self.layers.conv(
            self.layers.reshape(x, 1, *x.shape), self.rng.choice(_CHANNELS), kernel, padding=padding
        )
        return self.layers.reshape(result, *result.shape[1:])

    def depthwise(self, x):
        multiplier = self.rng.choice([1, 1, 1, 2, 3])
        return self.layers.depthwise(self.image(x), multiplier, *self.window(), self.pair(1, 1, 2))

    def transposed_conv(self, x):
        kernel = self.pair(1, 2, 2, 3, 4)
        stride = self.pair(1, 2, 2, 3) if self.is_u85 else (self.rng.choice([1, 2, 2]),) * 2
        crops = [self.rng.randrange(size) // 2 for size in kernel]
        out_pad = [
            -crops[0],
            self.rng.randrange(stride[0]) - crops[0],
            -crops[1],
            self.rng.randrange(stride[1]) - crops[1],
        ]
        return self.layers.transposed_conv(self.image(x), self.rng.choice(_CHANNELS[:11]), kernel, stride, out_pad)

    def linear(self, x):
        rows, channels = math.prod(x.shape[:-1]), self.rng.choice(_CHANNELS)
        flat = self.layers.reshape(x, *self.rng.choice([(1, 1, rows), (rows, 1, 1)]), x.shape[-1])
        result = self.layers.conv(flat, channels)
        return self.layers.reshape(result, *x.shape[:-1], channels) if self.rng.random() < 0.7 else result

    def pool(self, x):
        kind, (kernel, stride, padding) = self.rng.choice(["MAX", "AVG"]), self.window()
        x = self.image(x)
        if self.rng.random() < 0.2:
            return self.layers.pool(x, kind, x.shape[1:3])
        return self.layers.pool(x, kind, kernel, stride, (0, 0) if max(kernel) > 8 and kind == "AVG" else padding)

    def activation(self, x):
        layers = self.layers
        requantize = lambda x: layers.rescale(x, self.rng.choice([1, 0.5, self.rng.uniform(0.5, 2)]))  # noqa: E731
        return self.rng.choice([layers.relu, layers.table] * 3 + [layers.absolute, layers.negate, requantize])(x)

    def integers(self, x):
        rng, layers = self.rng, self.layers
        shape = [rng.choice([1, size]) for size in x.shape]
        small, large = (layers.random.integers(*bounds, shape) for bounds in ((0, 4), (-100, 100)))
        choices = [("CLZ", None), ("LOGICAL_LEFT_SHIFT", small), ("ARITHMETIC_RIGHT_SHIFT", small), ("ADD", large)]
        if self.is_u85:
            choices += [("BITWISE_NOT", None), ("LOGICAL_RIGHT_SHIFT", small + 24), ("INTDIV", 2 * small - 3)]
            choices += [(f"BITWISE_{op}", large) for op in ("AND", "OR", "XOR")]
        op, operand = rng.choice(choices)
        rounds = rng.random() < 0.5 or not self.is_u85  # ExecuTorch never asks the U55 to truncate
        attributes = {"round": rounds} if op == "ARITHMETIC_RIGHT_SHIFT" else {}
        return layers.integers(op, x, operand, **attributes)

    def partner(self, x, fits):
        """An earlier value, a layer on one, a constant or a further input. `fits` tells whether a shape will do."""
        earlier, kind = self.rng.choice([value for value in self.values if fits(value.shape)]), self.rng.random()
        if kind < 0.3:
            return earlier
        if kind < 0.8:
            return self.step(earlier, fits)
        return (self.layers.constant if kind < 0.9 else self.layers.input)(*earlier.shape)

    def broadcast_partner(self, x):
        if self.rng.random() < 0.2:
            return self.layers.constant(*(self.rng.choice([1, size]) for size in x.shape))

        def fits(shape):
            return len(shape) == len(x.shape) and all(
                1 in pair or pair[0] == pair[1] for pair in zip(shape, x.shape, strict=True)
            )

        return self.partner(x, fits)

    def binary(self, x):
        operands = self.rng.sample([x, self.broadcast_partner(x)], 2)
        op = self.rng.choice(["ADD", "ADD", "SUB", "MUL", "MUL", "MAXIMUM", "MINIMUM"])
        return self.layers.binary(op, *operands, ratio=self.rng.choice([None, None, None, 1, 0.5]))

    def halves(self, x):
        """Both operands are parts of one layer's result, as in a gated unit."""
        size, channels = self.rng.choice([1, 3]), self.rng.choice([16, 32, 64, 144, 256])
        x = self.layers.conv(self.image(x), channels, (size, size), padding=(size // 2,) * 2)
        axis = self.rng.choice([axis for axis in (1, 1, 2, 3) if x.shape[axis] > 1])
        shape, start = list(x.shape), [0] * len(x.shape)
        shape[axis] = self.rng.choice([x.shape[axis] // 2, self.rng.randrange(1, x.shape[axis])])
        start[axis] = x.shape[axis] - shape[axis]
        parts = [self.layers.slice(x, corner, shape) for corner in self.rng.sample([start, [0] * len(shape)], 2)]
        return self.layers.binary(self.rng.choice(["ADD", "SUB", "MUL"]), *parts)

    def select(self, x):
        other = self.broadcast_partner(x)
        condition = self.layers.binary(self.rng.choice(["GREATER", "GREATER_EQUAL", "EQUAL"]), x, other)
        return self.layers.select(condition, *self.rng.sample([x, other], 2))

    def concat(self, x):
        axis = self.axis(x)

        def fits(shape):
            return len(shape) == len(x.shape) and (*shape[:axis], *shape[axis + 1 :]) == (
                *x.shape[:axis],
                *x.shape[axis + 1 :],
            )

        operands = [x, *(self.partner(x, fits) for _ in range(self.rng.choice([1, 1, 2])))]
        return self.layers.concat(axis, *self.rng.sample(operands, len(operands)))

    def pad(self, x):
        padding = [0] * (2 * len(x.shape))
        for _ in range(self.rng.randint(1, 4)):
            padding[self.rng.randrange(2 * (len(x.shape) > 3), len(padding))] = self.rng.choice([1, 1, 2, 3, 16])
        return self.layers.pad(x, *padding)

    def slice(self, x):
        start, shape = [0] * len(x.shape), list(x.shape)
        for axis in {self.axis(x), self.axis(x)}:
            start[axis] = self.rng.choice([0, self.rng.randrange(shape[axis])])
            shape[axis] = self.rng.randint(1, shape[axis] - start[axis])
        if tuple(shape) == x.shape:
            raise ValueError("it takes everything")
        return self.layers.slice(x, start, shape)

    def transpose(self, x):
        order = self.rng.sample(range(len(x.shape)), len(x.shape))
        if len(order) == 4:
            order = self.rng.choice([order, (0, 3, 1, 2), (0, 2, 3, 1), (0, 2, 1, 3), (0, 1, 3, 2)])
        if list(order) == sorted(order):
            raise ValueError("it moves nothing")
        return self.layers.transpose(x, *order)

    def reshape(self, x):
        shape, rest = [], math.prod(x.shape)
        for _ in range(self.rng.randint(1, 3)):
            shape.append(self.rng.choice([size for size in range(1, 65) if rest % size == 0]))
            rest //= shape[-1]
        return self.layers.reshape(x, *self.rng.choice([shape, [1, *shape[1:]] if shape[0] == 1 else shape]), rest)

    def tile(self, x):
        return self.layers.tile(x, *(self.rng.choice([1, 1, 2, 3]) for _ in x.shape))

    def reverse(self, x):
        return (
            self.layers.reverse(x, self.axis(x))
            if self.is_u85
            else self.layers.reverse(self.image(x), self.rng.choice([1, 2]))
        )

    def reduction(self, x):
        return self.layers.reduce(self.rng.choice(["SUM", "SUM", "MAX", "MAX", "MIN"]), x, self.axis(x))

    def rows(self, x):
        return x if len(x.shape) == 3 else self.layers.reshape(x, math.prod(x.shape[:-2]), *x.shape[-2:])

    def matmul(self, x):
        if (self.layers.is_wide and not self.is_u85) or math.prod(x.shape[:-1]) > 200:
            raise ValueError("the U55 has none at 16 bits, and takes an operation for each column")
        x = self.rows(x)
        if self.rng.random() < 0.6:
            return self.layers.matmul(x, self.layers.transpose(self.activation(x), 0, 2, 1))
        return self.layers.matmul(x, self.layers.input(x.shape[0], x.shape[2], self.rng.choice(_CHANNELS[:9])))

    def resize(self, x):
        x, factor = self.image(x), self.rng.choice([2, 2, 4])
        sizes = [size * factor for size in x.shape[1:3]]
        if not self.is_u85:
            if x.shape[0] > 1:
                raise ValueError("ExecuTorch keeps it from the U55")
            return self.layers.resize(x, sizes)
        if self.rng.random() < 0.4:
            sizes = [self.rng.randint(max(size // 3, 1), 3 * size) for size in x.shape[1:3]]
        return self.layers.resize(x, sizes, self.rng.random() < 0.5, self.rng.random() < 0.3)

    def indexing(self, x):
        x = self.rows(x)
        count = self.rng.randint(1, x.shape[1])
        indices = self.layers.indices([self.rng.sample(range(x.shape[1]), count) for _ in range(x.shape[0])])
        if self.rng.random() < 0.7:
            return self.layers.gather(x, indices)
        return self.layers.scatter(x, indices, self.layers.input(x.shape[0], count, x.shape[2]))
