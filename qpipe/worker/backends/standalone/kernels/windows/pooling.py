"""Writes pools, which sum their windows or take their greatest values."""

import math
from collections.abc import Mapping

from qpipe.worker.backends.standalone.kernels.stage import CoreModel, KernelStage, RowAccess
from qpipe.worker.backends.standalone.kernels.windows.layer import WindowLayer
from qpipe.worker.backends.standalone.kernels.writer import KernelUse, KernelWriter
from qpipe.worker.backends.standalone.schedule import Call
from qpipe.worker.backends.standalone.views import Buffer

_TAP_CYCLES = 6


class PoolStage(KernelStage):
    """By rows, a global pool takes the rows of its input as they come, and keeps its sums in the scratch."""

    def __init__(self, call: Call, core: CoreModel, layer: WindowLayer) -> None:
        super().__init__(call, core)
        self.layer, self._is_global = layer, layer.y.is_global and layer.x.is_global

    @property
    def is_exact(self) -> bool:
        layer, scale = self.layer, self.layer.requantization
        # A sum is formed before it is multiplied by the weight.
        return not scale or (scale.fits and layer.y.kernel * layer.x.kernel < 1 << 32 - 8 * layer.input_size)

    @property
    def lanes(self) -> int:
        """It takes so many channels at a time."""
        layer, is_max = self.layer, self.layer.kind == "max"
        widths = {"mve": (16, 8, 4) if is_max else (4,), "dsp": (4 // layer.input_size,) if is_max else ()}
        fitting = (x for x in widths.get(self.core.isa, ()) if x <= min(layer.channels, 16 // layer.input_size))
        return next(fitting, 1)

    @property
    def follows(self) -> bool:
        return True

    @property
    def row_access(self) -> RowAccess | None:
        layer = self.layer
        if not (access := layer.row_access) or not self._is_global:
            return access
        return RowAccess(layer.y.inputs, {layer.source.buffer: layer.pitches[0]}, is_narrow=layer.is_sequence)

    @property
    def leads(self) -> Mapping[Buffer, int]:
        return self.layer.leads()

    def scratch_bytes(self, *, by_rows: bool) -> int:
        return 4 * self.lanes * math.ceil(self.layer.channels / self.lanes) if by_rows and self._is_global else 0

    def cycles(self, rows_at_once: int | None = None) -> float:
        layer = self.layer
        return math.prod(layer.destination.shape) * layer.y.kernel * layer.x.kernel * _TAP_CYCLES / self.lanes

    def write(self, name: str, *, by_rows: bool) -> KernelUse:
        kernel, layer, values = KernelWriter(), self.layer, self.layer.numbers()
        kernel.pointer("input", layer.source)
        if carries := bool(self.scratch_bytes(by_rows=by_rows)):
            kernel.scratch()
        if scale := layer.requantization:
            gain, shift = 1 << scale.lift, int(scale.high_shifts[0])
            values |= {"weight": int(layer.weights.flat[0]) * gain, "bias": int(scale.bias[0]) * gain}
            values |= {"multiplier": int(scale.multipliers[0]), "shift": shift, "zero": scale.zero}
        shape = {"lanes": self.lanes, "carries": carries, "is_global": self._is_global, "scale": scale}
        layer.write(kernel, "pool", values, by_rows=by_rows, isa=self.core.isa, **shape)
        return kernel.finish(name, layer.destination)
