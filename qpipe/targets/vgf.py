"""VGF, for Vulkan."""

from typing import TYPE_CHECKING

from qpipe.targets import tosa
from qpipe.targets.base import ALL_IO, ALL_SCHEMES, Capabilities, DelegateKind, Target
from qpipe.targets.family import Family

if TYPE_CHECKING:
    from qpipe.spec.sections import Spec


class Vgf(Family):
    name = "vgf"
    features = ("integer-kernels", "integer-only", "tosa-delegate")
    targets = (Target("vgf", "vgf", "qpipe.worker.backends.vgf:Vgf", ALL_SCHEMES, ALL_IO, ("tosa",)),)
    delegate = DelegateKind(
        "VgfBackend",
        "qpipe.worker.backends.vgf.delegate:VgfFiles",
        "vgf_backend",
        runs_in="vulkan",
        is_compiled=True,
        handle_bytes=512,  # by its members, about 300
        option="EXECUTORCH_BUILD_VGF",
    )
    tools = ("ai-ml-sdk-model-converter",)

    def capabilities(self, target: Target) -> Capabilities:
        return Capabilities(folds_constants=True)

    def tosa(self, spec: "Spec") -> str:
        return tosa.spelled(spec.target.tosa or ("tosa-1.0+int" if spec.quantization else "tosa-1.0+fp"), spec)
