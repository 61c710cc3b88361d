"""Writes the call of a command stream, whose inputs and outputs lie in the NPU's scratch if they can."""

from collections.abc import Mapping

import numpy as np

from qpipe.worker.backends.standalone.expressions import Anchor
from qpipe.worker.backends.standalone.kernels.stage import CoreModel, KernelStage, Overlay, RowAccess
from qpipe.worker.backends.standalone.kernels.writer import KernelUse, KernelWriter
from qpipe.worker.backends.standalone.schedule import Call
from qpipe.worker.backends.standalone.views import Buffer, View
from qpipe.worker.pte.support import DriverJob


class NpuStage(KernelStage):
    def __init__(self, call: Call, core: CoreModel) -> None:
        super().__init__(call, core)
        assert isinstance(call.value, Anchor)
        self._job: DriverJob = call.value.operator.attributes["job"]
        self._inputs = list(zip(call.value.operands, self._job.input_offsets, strict=False))
        self._outputs = list(zip((call.destination, *call.further), self._job.output_offsets, strict=False))

    @property
    def overlay(self) -> Overlay:
        inputs, outputs = ([(view.buffer, offset) for view, offset in side] for side in (self._inputs, self._outputs))
        return Overlay(self._job.scratch_bytes, inputs, outputs)

    @property
    def row_access(self) -> RowAccess | None:
        return None

    @property
    def leads(self) -> Mapping[Buffer, int]:
        return {}

    def cycles(self, rows_at_once: int | None = None) -> float:
        return 1  # there is no other way to compute it

    def write(self, name: str, *, by_rows: bool) -> KernelUse:
        kernel, job = KernelWriter(), self._job
        regions = [
            f"{kernel.pointer(stem, _aligned(stem, data))}, {kernel.parameter(f'{stem}_size', len(data))}"
            for stem, data in (("commands", job.payload), ("constants", job.constants))
        ]
        kernel.scratch()
        kernel.parameters(scratch_size=job.scratch_bytes)

        def copy(pointer: str, view: View, offset: int, *, is_input: bool) -> str:
            slot, size = f"scratch + {kernel.parameter('offset', offset)}", kernel.parameter("size", view.buffer.bytes)
            ends = (slot, pointer) if is_input else (pointer, slot)
            return f"if ((const void*){pointer} != {slot}) memcpy({', '.join(ends)}, (size_t){size});"

        kernel.lines += (copy(kernel.pointer("input", x), x, offset, is_input=True) for x, offset in self._inputs)
        kernel.lines.append(f"if (RUN_NPU({', '.join(regions)}, scratch, scratch_size)) return 2;")
        results = ["output", *(kernel.result(view) for view in self.call.further)]
        kernel.lines += (copy(x, *slot, is_input=False) for x, slot in zip(results, self._outputs, strict=False))
        return kernel.finish(name, self.call.destination)


def _aligned(name: str, data: bytes) -> View:
    """The driver takes only addresses on multiples of 16."""
    values = np.frombuffer(data + bytes(-len(data) % 16 if data else 16), np.int8)
    return View.of(Buffer(name, "int8", values.shape, values, alignment=16))
