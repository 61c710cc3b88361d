"""Describes a layer that slides a window over channels-last images."""

import re
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from qpipe.worker.backends.standalone.kernels import writer
from qpipe.worker.backends.standalone.kernels.stage import RowAccess
from qpipe.worker.backends.standalone.kernels.windows.requantization import Requantization
from qpipe.worker.backends.standalone.kernels.writer import C_TYPES, KernelWriter
from qpipe.worker.backends.standalone.views import Buffer, View
from qpipe.worker.backends.tosa.graph import Array

_LEARNED = ("filling", "weight", "bias", "multiplier", "shift", "zero")


@dataclass(frozen=True)
class SlidingAxis:
    inputs: int = 1
    outputs: int = 1
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    pad: int = 0
    """This padding is before the input. The other sizes decide what is after it."""

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def span(self, outputs: int) -> int:
        """Counts the inputs, with padding, under so many windows in a row."""
        return (outputs - 1) * self.stride + self.reach

    @property
    def is_padded(self) -> bool:
        return self.pad > 0 or self.span(self.outputs) > self.inputs

    @property
    def is_pointwise(self) -> bool:
        return self == SlidingAxis(self.inputs, self.inputs)

    @property
    def is_global(self) -> bool:
        """Tells whether one window has the whole axis."""
        return self == SlidingAxis(self.inputs, 1, self.inputs)


@dataclass(frozen=True, eq=False)
class WindowLayer:
    kind: Literal["conv", "depthwise", "sum", "max"]
    source: View
    destination: View
    images: int
    y: SlidingAxis
    x: SlidingAxis
    channels: int
    output_channels: int
    filling: int
    """The padding holds this code."""
    weights: Array
    """The axes are the output channel, y, x and the input channel, which has size 1 but in a `conv`."""
    requantization: Requantization | None

    @property
    def is_sequence(self) -> bool:
        """Tells whether each row is one pixel, as in a 1-D layer."""
        return self.x == SlidingAxis()

    @property
    def is_pointwise(self) -> bool:
        return self.y.is_pointwise and self.x.is_pointwise

    @property
    def input_size(self) -> int:
        return self.source.buffer.element_bytes

    @property
    def output_size(self) -> int:
        return self.destination.buffer.element_bytes

    @property
    def pitches(self) -> tuple[int, int]:
        """Gives the bytes in a row of the input, and in one of the output."""
        return self.x.inputs * self.channels * self.input_size, self.x.outputs * self.output_channels * self.output_size

    @property
    def row_access(self) -> RowAccess | None:
        if self.images > 1 or not self.source.is_whole:
            return None
        pitches = dict(zip((self.source.buffer, self.destination.buffer), self.pitches, strict=True))
        return RowAccess(self.y.outputs, pitches, self.y.stride, self.y.pad, self.y.reach, self.is_sequence)

    def as_pixels(self) -> Self:
        """Makes each pixel of a pointwise layer a row."""
        pixels = self.y.inputs * self.x.inputs
        return replace(self, y=SlidingAxis(pixels, pixels), x=SlidingAxis()) if self.is_pointwise else self

    def leads(self, rows_at_once: int = 1, *, read_ahead: int = 0, kept: int = 0) -> dict[Buffer, int]:
        """Finds how far the output has to start before the input, so that it overwrites no row that is still needed.

        The kernel writes `rows_at_once`. It has then copied the windows of `read_ahead` rows, and `kept` rows more.
        """
        if self.images > 1:
            return {}
        (input_pitch, output_pitch), y, rows = self.pitches, self.y, np.arange(self.y.outputs)
        needed = np.clip((rows + read_ahead) * y.stride - y.pad + kept, 0, y.inputs)
        written = np.minimum(rows + rows_at_once, y.outputs)
        return {self.source.buffer: max(int((written * output_pitch - needed * input_pitch).max()), 0)}

    def numbers(self) -> dict[str, int]:
        """Names the layer's sizes as its templates do."""
        axes = {f"{key}_{name}": x for name, axis in (("y", self.y), ("x", self.x)) for key, x in asdict(axis).items()}
        sizes = {"images": self.images, "channels": self.channels, "pitch": self.x.inputs * self.channels}
        return axes | sizes | {"reach_y": self.y.reach, "filling": self.filling}

    def write(
        self, kernel: KernelWriter, template: str, numbers: dict[str, int], *, by_rows: bool, **values: Any
    ) -> None:
        """Adds the body of a kernel, and as parameters those of the `numbers` that it names."""
        types = {
            "In": C_TYPES[self.source.dtype],
            "Out": C_TYPES[self.destination.dtype],
            "input_size": self.input_size,
        }
        form = {"is_batched": self.images > 1, "is_sequence": self.is_sequence, "by_rows": by_rows}
        form["is_padded"] = self.y.is_padded or self.x.is_padded
        kernel.lines.append(body := writer.render(f"windows/{template}.c", **types, **form, **values, kernel=kernel))
        named = set(re.findall(r"\w+", re.sub(r"/\*.*?\*/", "", body)))
        for name in filter(named.__contains__, numbers):
            assert (kernel.learned if name in _LEARNED else kernel.parameter)(name, numbers[name]) == name
        if by_rows:
            kernel.take_rows()
