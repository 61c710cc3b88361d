"""Writes the micro-kernels of depthwise convolutions, which have a channel in each lane."""

import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from qpipe.worker.backends.standalone.kernels.stage import CoreModel
from qpipe.worker.backends.standalone.kernels.windows import assembly
from qpipe.worker.backends.standalone.kernels.windows.layer import WindowLayer
from qpipe.worker.backends.standalone.kernels.windows.microkernel import Microkernel
from qpipe.worker.backends.standalone.kernels.writer import KernelWriter
from qpipe.worker.backends.tosa.graph import Array

_MOST_UNROLLED = 16
_RUN = 8
"""A long 1-D window is walked as rows of so many taps."""


def variants(layer: WindowLayer, core: CoreModel) -> list[Microkernel]:
    is_narrow = layer.input_size == layer.output_size == 1
    widths = {"scalar": [4], "dsp": [4 // layer.input_size], "mve": [16, 8] if is_narrow else [8]}[core.isa]
    return [x for x in (Depthwise(layer, core, 1, lanes) for lanes in widths) if x.is_exact]


@dataclass(frozen=True, eq=False)
class Depthwise(Microkernel):
    """A loop takes `repeats` rows of `width` taps. The `rest` follow, in rows of the same width."""

    @property
    def _taps(self) -> int:
        return self.layer.y.kernel * self.layer.x.kernel

    @property
    def _is_flat(self) -> bool:
        return self._taps in (self.layer.y.kernel, self.layer.x.kernel)

    @property
    def width(self) -> int:
        return self.layer.x.kernel if not self._is_flat else self._taps if self._taps <= _MOST_UNROLLED else _RUN

    @property
    def repeats(self) -> int:
        return self._taps // self.width if self._taps > _MOST_UNROLLED else 0

    @property
    def rest(self) -> int:
        return self._taps - self.repeats * self.width

    @property
    def overreads(self) -> bool:
        return self.layer.channels < self.channels

    @functools.cached_property
    def _summed(self) -> int:
        """The products of any so many taps in a row have a sum that fits in 16 bits."""
        sizes = np.abs(self.layer.weights.reshape(self.layer.channels, -1))
        runs = range(2, min(self._taps, _MOST_UNROLLED) + 1) if self.layer.input_size == 1 else ()
        fitting = (
            x for x in runs if np.lib.stride_tricks.sliding_window_view(sizes, x, 1).sum(2).max() * 128 < 1 << 15
        )
        return max(fitting, default=1)

    @functools.cached_property
    def constants(self) -> dict[str, Array]:
        weights = self.layer.weights.reshape(self.layer.channels, -1)[self.groups]
        if self.core.isa == "dsp":
            # SMLAD takes two taps of a channel, as halfwords.
            runs = np.split(weights, self.width * np.arange(1, self.repeats + 1), 2)
            pairs = [run[..., at : at + 2] for run in runs for at in range(0, run.shape[2], 2)]
            halfwords = np.concatenate([pair.reshape(len(pair), -1) for pair in pairs], 1)
            ordered = np.stack([halfwords, halfwords >> 8], 2)
        else:
            ordered = weights.swapaxes(1, 2)
        return {"weights": self._records(self.requantization.bias, ordered, self.requantization.multipliers)}

    @property
    def _shape(self) -> dict[str, Any]:
        summed = self._summed if self.core.isa == "mve" else 2 if self.core.isa == "dsp" else 1
        return self._values(width=self.width, repeats=self.repeats, rest=self.rest, summed=summed)

    def _assembly(self, stem: str, values: dict[str, Any]) -> str:
        """A value is multiplied only once, so without an extension there is little that a compiler could lose."""
        return "" if self.core.isa == "scalar" else super()._assembly(stem, values)

    def cycles(self, pixels: int) -> float:
        costs, groups = self.core.costs, len(self.groups)
        if self.core.isa == "scalar":
            return pixels * groups * self.channels * self._taps * (2 * costs.further_load + costs.multiply_add)
        trips = {"1": pixels, "2": groups, "3": self.repeats}
        return assembly.estimate(self._assembly("depthwise", self._shape), trips, costs)

    def statements(self, kernel: KernelWriter, counts: Collection[int], steps: tuple[int, int]) -> str:
        tap_step = steps[0] if self.layer.x.kernel == 1 else steps[1]
        kernel.parameters(tap_step=tap_step, row_step=self.width * tap_step if self._is_flat else steps[0])
        routine = self._routine(kernel, "depthwise", self._shape)
        call = f"{routine}(window, output, weights, pixels, pixel_step, tap_step, row_step);"
        return f"{call}\noutput += pixels * output_channels;"
