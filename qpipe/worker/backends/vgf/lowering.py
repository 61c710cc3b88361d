"""Lowers a graph to VGF, through Arm's model converter."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

from executorch.backends.arm.quantizer import VgfQuantizer
from executorch.backends.arm.vgf import VgfBackend, VgfCompileSpec, VgfPartitioner
from executorch.backends.arm.vgf.backend import vgf_compile
from executorch.backends.arm.vgf.model_converter import find_model_converter_binary
from torch import Tensor

from qpipe.errors import StageError, ToolError
from qpipe.worker.backends.base import Compiled
from qpipe.worker.backends.tosa.lowering import Tosa


class Vgf(Tosa):
    delegate = "VgfBackend"
    quantizer_class = VgfQuantizer
    partitioner_class = VgfPartitioner

    def compile_spec(self) -> Any:
        _require_converter()
        return VgfCompileSpec(self.profile.tosa)

    def stopping_at_tosa(self) -> AbstractContextManager[object]:
        # Private, and the only seam between the backend's own passes and the converter.
        return mock.patch.object(VgfBackend, "_compile_tosa_flatbuffer", lambda graph, *_: graph)

    def weight_bytes(self, codes: Tensor, bits: int, *, is_depthwise: bool) -> int:
        return codes.numel()  # the converter unpacks 4-bit weights

    @staticmethod
    def compile(graph: bytes, options: dict[str, str], folder: Path) -> Compiled:
        _require_converter()
        try:
            return Compiled(vgf_compile(graph, []))
        except RuntimeError as error:
            print(error)
            cause = str(error).partition("Stderr:")[2].strip().partition("\n")[0]
            raise StageError(f"the model converter cannot compile the graph: {cause}") from None


def _require_converter() -> None:
    if not find_model_converter_binary():
        raise ToolError("the VGF model converter is not installed", hint="install qpipe with its `vgf` extra")
