"""Holds what the stages of custom operators share, and those that only fill in a template."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from qpipe.worker.backends.standalone import operators
from qpipe.worker.backends.standalone.expressions import Anchor
from qpipe.worker.backends.standalone.kernels.stage import KernelStage, RowAccess
from qpipe.worker.backends.standalone.kernels.writer import C_TYPES, KernelUse, KernelWriter, render
from qpipe.worker.backends.standalone.views import Buffer


class CustomStage(KernelStage):
    """It is the only way to compute its call, so its cycles need no estimate."""

    @property
    def arguments(self) -> dict[str, Any]:
        """Gives the operator's arguments, with a dense view for each tensor."""
        anchor = self.call.value
        assert isinstance(anchor, Anchor)
        return operators.custom_arguments(anchor.operator, anchor.operands)

    @property
    def row_access(self) -> RowAccess | None:
        return None

    @property
    def leads(self) -> Mapping[Buffer, int]:
        return {}

    def cycles(self, rows_at_once: int | None = None) -> float:
        return 1


class TopIndicesStage(CustomStage):
    def write(self, name: str, *, by_rows: bool) -> KernelUse:
        kernel, given = KernelWriter(), self.arguments
        rows = given["rows"]
        kernel.pointer("input", rows)
        kernel.parameters(rows=rows.shape[0], length=rows.shape[1], count=given["count"])
        values = {"T": C_TYPES[rows.dtype], "is_float": rows.dtype == "fp32", "is_largest": given["is_largest"]}
        precedes = kernel.routine("precedes", render("precedes.c", **values))
        kernel.lines.append(
            render(
                "top_indices.c",
                sift=kernel.routine("sift", render("sift.c", precedes=precedes, **values)),
                precedes=precedes,
            )
        )
        return kernel.finish(name, self.call.destination)


class NmsStage(CustomStage):
    @property
    def _index_bits(self) -> int:
        return 16 if self.arguments["scores"].shape[0] < 1 << 15 else 32

    def scratch_bytes(self, *, by_rows: bool) -> int:
        return int(self.arguments["scores"].shape[0]) * self._index_bits // 8

    def write(self, name: str, *, by_rows: bool) -> KernelUse:
        kernel, given = KernelWriter(), self.arguments
        pointers = {
            key: given.get(key) and kernel.pointer(key, given[key]) for key in ("boxes", "scores", "valid", "classes")
        }
        kernel.scratch()
        kernel.parameters(length=given["scores"].shape[0], limit=given["limit"])
        # torchvision compares in double precision, so the threshold is rounded down.
        threshold = np.float32(given["threshold"])
        threshold = (
            np.nextafter(threshold, -np.inf, dtype=np.float32) if float(threshold) > given["threshold"] else threshold
        )
        kernel.parameter("threshold", float(threshold), "fp32")
        precedes = kernel.routine("precedes", render("precedes.c", T="float", is_float=True, is_largest=True))
        kernel.lines.append(render("nms.c", Index=f"int{self._index_bits}_t", precedes=precedes, **pointers))
        return kernel.finish(name, self.call.destination)
