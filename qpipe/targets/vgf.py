"""Describes the VGF target, and finds what it needs to run on this machine's Vulkan."""

import importlib.util
import os
from pathlib import Path
from typing import TYPE_CHECKING

from qpipe.errors import Invalid
from qpipe.targets import tosa
from qpipe.targets.base import ALL_IO, ALL_SCHEMES, Capabilities, DelegateKind, Target
from qpipe.targets.family import Family

if TYPE_CHECKING:
    from qpipe.spec.sections import Spec
    from qpipe.spec.target_section import TargetSpec

_DRIVER_FOLDERS = ("/usr/share/vulkan/icd.d", "/usr/local/share/vulkan/icd.d", "/etc/vulkan/icd.d")


def _layer() -> Path | None:
    package = importlib.util.find_spec("emulation_layer")
    return Path(package.origin).parent / "deploy" if package and package.origin else None


def _driver() -> str | None:
    """Finds the user's choice, or else lavapipe, which needs no GPU and gives the same result everywhere."""
    if (chosen := os.environ.get("VK_ICD_FILENAMES")) is not None:
        return chosen if any(Path(file).is_file() for file in chosen.split(os.pathsep)) else None
    return next((str(file) for folder in _DRIVER_FOLDERS for file in sorted(Path(folder).glob("lvp_icd*.json"))), None)


class Vulkan:
    """Runs VGF natively, with Arm's emulation layer and a Vulkan driver."""

    name = "Vulkan"

    def describe(self) -> str:
        return "VGF runs natively" if self.is_available() else "VGF runs through its TOSA graph"

    def is_available(self) -> bool:
        return bool(_layer() and _driver())

    def library_path(self) -> dict[str, str]:
        if not (layer := _layer()):
            return {}
        return {
            "LD_LIBRARY_PATH": os.pathsep.join(filter(None, (os.environ.get("LD_LIBRARY_PATH"), str(layer / "lib"))))
        }

    def environment(self) -> dict[str, str]:
        layer, driver = _layer(), _driver()
        assert layer and driver
        manifests = [next(layer.rglob(f"VkLayer_{name}.json")) for name in ("Graph", "Tensor")]
        return {
            "VK_LAYER_PATH": os.pathsep.join(map(str, manifests)),
            "VK_INSTANCE_LAYERS": "VK_LAYER_ML_Graph_Emulation:VK_LAYER_ML_Tensor_Emulation",
            "VK_ICD_FILENAMES": driver,
        }


class VgfFamily(Family):
    name = "vgf"
    features = ("integer-kernels", "integer-only", "tosa-delegate")
    targets = (Target("vgf", "vgf", "qpipe.worker.backends.vgf:Vgf", ALL_SCHEMES, ALL_IO, ("tosa",)),)
    delegate = DelegateKind(
        "VgfBackend",
        "qpipe.worker.backends.vgf.delegate:VgfFiles",
        "vgf_backend",
        driver=Vulkan(),
        is_compiled=True,
        handle_bytes=512,  # by its members, about 300
        option="EXECUTORCH_BUILD_VGF",
    )
    tools = ("ai-ml-sdk-model-converter",)

    def capabilities(self, target: Target) -> Capabilities:
        return Capabilities(folds_constants=True)

    def validate(self, section: "TargetSpec") -> None:
        if section.tosa and not tosa.is_tosa(section.tosa):
            raise Invalid(f'"{section.tosa}" is not a TOSA specification', "write it like tosa-1.0+int+fp", ("tosa",))

    def tosa(self, spec: "Spec") -> str:
        return tosa.spelled(spec.target.tosa or ("tosa-1.0+int" if spec.quantization else "tosa-1.0+fp"), spec)


FAMILY = VgfFamily()
