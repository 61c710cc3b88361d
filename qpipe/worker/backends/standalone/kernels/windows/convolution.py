"""Writes the driver of a convolution, which hands runs of pixels to a micro-kernel.

A micro-kernel knows no padding, and that of a full convolution needs each window in one piece. Where the input is not
like that, the driver copies what some windows cover to a band in the scratch.
"""

import functools
import math
from collections.abc import Mapping
from typing import Literal

from qpipe.worker.backends.standalone.kernels.stage import CoreModel, KernelStage, RowAccess
from qpipe.worker.backends.standalone.kernels.windows.microkernel import Microkernel
from qpipe.worker.backends.standalone.kernels.writer import KernelUse, KernelWriter
from qpipe.worker.backends.standalone.schedule import Call
from qpipe.worker.backends.standalone.views import Buffer, View

_STRIP = {"strip": 12, "patches": 6}
"""These layouts take so many pixels at a time, which every tile divides."""
_RUN_CYCLES = 20
"""A driver takes about so many cycles for each run of pixels, besides its copies."""


class ConvolutionStage(KernelStage):
    def __init__(self, call: Call, core: CoreModel, microkernel: Microkernel) -> None:
        super().__init__(call, core)
        self.microkernel, self.layer = microkernel, microkernel.layer

    @functools.cached_property
    def layout(self) -> Literal["direct", "strip", "band", "patches"]:
        """Says where the windows lie: in the input, or in a copy of some pixels', of a row's, or of each by itself."""
        layer, is_full = self.layer, self.layer.kind == "conv"
        if is_full and (layer.y if layer.is_sequence else layer.x).dilation > 1:
            return "patches"
        is_in_pieces = is_full and layer.y.kernel > 1 and not layer.is_sequence
        if not (layer.y.is_padded or layer.x.is_padded or is_in_pieces):
            return "direct"
        return "strip" if layer.is_sequence else "band"

    @property
    def _kept(self) -> int:
        """A band keeps so many of its rows for the next row of the output."""
        y = self.layer.y
        return max(y.kernel - y.stride, 0) if y.dilation == 1 else 0

    @property
    def _band_bytes(self) -> int:
        y, x, strip = self.layer.y, self.layer.x, _STRIP.get(self.layout, 0)
        pixels = {
            "direct": 0,
            "strip": y.span(min(strip, y.outputs)),
            "band": y.kernel * x.span(x.outputs),
            "patches": strip * y.kernel * x.kernel,
        }
        return pixels[self.layout] * self.layer.channels * self.layer.input_size

    def scratch_bytes(self, *, by_rows: bool) -> int:
        return self.microkernel.panel_bytes + self._band_bytes

    @property
    def overreads(self) -> bool:
        return self.microkernel.overreads

    @property
    def row_access(self) -> RowAccess | None:
        return self.layer.row_access

    @functools.cached_property
    def leads(self) -> Mapping[Buffer, int]:
        layer, tile, is_copied = self.layer, self.microkernel.pixels, self.microkernel.panel_bytes > 0
        if self.layout in ("strip", "band"):
            return layer.leads(read_ahead=1, kept=self._kept if self.layout == "band" else 0)
        if self.layout == "direct" and (layer.is_sequence or layer.is_pointwise):
            pixels = layer.as_pixels()
            return pixels.leads(read_ahead=1) if is_copied else pixels.leads(tile)
        return layer.leads()

    def _runs(self, rows_at_once: int | None) -> dict[int, int]:
        """Counts the runs of an image by their pixels."""
        layer, width = self.layer, self.layer.x.outputs
        pixels = layer.y.outputs * width
        is_one_run = self.layout == "direct" and (layer.is_sequence or (layer.is_pointwise and not rows_at_once))
        longest = _STRIP.get(self.layout, pixels if is_one_run else width)
        whole, rest = divmod(pixels, longest := min(longest, (rows_at_once or pixels) * width))
        return {longest: whole} | ({rest: 1} if rest else {})

    @functools.cache  # noqa: B019  # a job is a process of its own
    def cycles(self, rows_at_once: int | None = None) -> float:
        each = _RUN_CYCLES + self.core.byte_copy * self._band_bytes
        runs = self._runs(rows_at_once).items()
        return self.layer.images * sum(count * (each + self.microkernel.cycles(pixels)) for pixels, count in runs)

    def write(self, name: str, *, by_rows: bool) -> KernelUse:
        kernel, microkernel, is_full = KernelWriter(), self.microkernel, self.layer.kind == "conv"
        layer = self.layer.as_pixels() if self.layer.is_pointwise and not by_rows else self.layer
        y, x, channels = layer.y, layer.x, layer.channels
        kernel.pointer("input", layer.source)
        for stem, words in microkernel.constants.items():
            kernel.pointer(stem, View.constant(stem, "int32", words))
        if self.scratch_bytes(by_rows=by_rows):
            kernel.scratch()
        # In a band, these are the distances between the pixels of a column and between those of a row.
        down, across = (channels, y.kernel * channels) if is_full else (x.span(x.outputs) * channels, channels)
        if self.layout == "band":
            pixel_step, steps = x.stride * across, (down, x.dilation * across)
        elif self.layout == "patches":
            pixel_step, steps = layer.weights[0].size, (0, 0)
        else:
            pixel_step = (y if layer.is_sequence else x).stride * channels
            steps = y.dilation * x.inputs * channels, x.dilation * channels
        kernel.parameters(pixel_step=pixel_step, output_channels=layer.output_channels)
        is_any_count = by_rows and (layer.is_sequence or self.layout == "patches")
        counts = range(1, 1 + microkernel.pixels) if is_any_count else list(self._runs(1 if by_rows else None))
        values = layer.numbers() | {
            "down": down,
            "across": across,
            "kept": self._kept,
            "strip": _STRIP.get(self.layout, 0),
            "band_bytes": self._band_bytes,
            "panel_bytes": microkernel.panel_bytes,
            "columns": max(min(x.inputs, x.span(x.outputs) - x.pad), 0),
            "left": min(x.pad, x.span(x.outputs)),
        }
        shape = {
            "compute": microkernel.statements(kernel, counts, steps),
            "is_interleaved": across > channels,
            "keeps": self._kept > 0,
            "chunk": 1 << min(int(math.log2(channels * layer.input_size)), 4),
            "pixel_bytes": channels * layer.input_size,
        }
        layer.write(kernel, self.layout, values, by_rows=by_rows, isa=self.core.isa, **shape)
        return kernel.finish(name, layer.destination)
