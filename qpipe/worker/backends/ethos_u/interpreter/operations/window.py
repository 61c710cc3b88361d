"""Describes the sliding window of convolutions and pools."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from qpipe.worker.backends.ethos_u.interpreter.blocks import Reach
from qpipe.worker.backends.ethos_u.interpreter.errors import StreamError
from qpipe.worker.backends.ethos_u.interpreter.feature_maps import Shape, require_sane
from qpipe.worker.backends.ethos_u.interpreter.footprints import Box
from qpipe.worker.backends.ethos_u.interpreter.memory import Array
from qpipe.worker.backends.ethos_u.interpreter.planning import Planning
from qpipe.worker.backends.ethos_u.interpreter.registers import choose


@dataclass(frozen=True)
class WindowAxis:
    outputs: int
    size: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def padded(self) -> int:
        return (self.outputs - 1) * self.stride + self.reach

    @property
    def inputs(self) -> int:
        """No register holds the input's size. It is whatever the output needs."""
        return self.padded - self.before - self.after

    def under(self, outputs: range, factor: int) -> range:
        """Finds the inputs that some outputs need, if they are upscaled by `factor`. The padding has indices too."""
        first, last = outputs[0] * self.stride - self.before, outputs[-1] * self.stride - self.before + self.reach - 1
        return range(first // factor, last // factor + 1)


@dataclass(frozen=True)
class Window:
    y: WindowAxis
    x: WindowAxis
    upscaling: str | None
    """Before the padding, the input may be doubled in both directions."""

    @classmethod
    def from_registers(cls, plan: Planning) -> Self:
        registers, (height, width, depth) = plan.registers, plan.output_shape
        strides = registers["KERNEL_STRIDE"]
        if strides.bits(5):
            raise StreamError("cuts its kernel into parts of 4x4, which the interpreter does not know")

        def axis(outputs: int, name: str, sides: tuple[str, str], low: int, high: int, dilated: int) -> WindowAxis:
            dilation = 1 + strides.bits(dilated)
            size = (registers.size(f"KERNEL_{name}") - 1) // dilation + 1
            before, after = (registers[f"IFM_PAD_{side}"].parameter for side in sides)
            return WindowAxis(outputs, size, 1 + strides.bits(low) + 2 * strides.bits(high), dilation, before, after)

        y = axis(height, "HEIGHT", ("TOP", "BOTTOM"), low=1, high=9, dilated=4)
        x = axis(width, "WIDTH", ("LEFT", "RIGHT"), low=0, high=6, dilated=3)
        require_sane(y.padded, x.padded, depth)
        return cls(y, x, choose({0: None, 1: "repeat", 2: "zeros"}, registers["IFM_UPSCALE"].parameter, "upscaling"))

    @property
    def is_padded(self) -> bool:
        return any(axis.before or axis.after for axis in (self.y, self.x))

    @property
    def _factor(self) -> int:
        return 2 if self.upscaling else 1

    def input_shape(self, depth: int) -> Shape:
        return math.ceil(self.y.inputs / self._factor), math.ceil(self.x.inputs / self._factor), depth

    def reach(self, slices: Sequence[range] = ()) -> Reach:
        """Takes the slices of the input's channels if a result sums over all. Otherwise it needs only its own."""

        def jobs(block: Box) -> list[Box]:
            rows, columns = self.y.under(block[0], self._factor), self.x.under(block[1], self._factor)
            return [(rows, columns, channels) for channels in slices or [block[2]]]

        return jobs

    def spread(self, values: Array, padding: int = 0) -> Array:
        """Upscales and pads the input, as the kernel sees it."""
        if not (self.upscaling or self.is_padded):
            return values
        y, x = self.y, self.x
        result = np.full((len(values), y.padded, x.padded, values.shape[3]), padding, values.dtype)
        inside = result[:, y.before : y.before + y.inputs, x.before : x.before + x.inputs]
        if self.upscaling == "zeros":
            inside[...] = 0
            inside[:, ::2, ::2] = values
        elif self.upscaling == "repeat":
            inside[...] = values.repeat(2, 1).repeat(2, 2)[:, : y.inputs, : x.inputs]
        else:
            inside[...] = values
        return result

    def patches(self, spread: Array) -> Array:
        """Views the input by sample, output row and column, the kernel's row and column, and channel."""
        y, x = self.y, self.x
        whole = np.lib.stride_tricks.sliding_window_view(spread, (1, y.reach, x.reach, 1))[..., 0, :, :, 0]
        return np.moveaxis(whole[:, :: y.stride, :: x.stride, :, :: y.dilation, :: x.dilation], 3, 5)
