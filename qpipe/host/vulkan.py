"""Find what VGF needs to run natively: Arm's emulation layer and a Vulkan driver."""

import importlib.util
import os
from pathlib import Path

_DRIVER_FOLDERS = ("/usr/share/vulkan/icd.d", "/usr/local/share/vulkan/icd.d", "/etc/vulkan/icd.d")


def _layer() -> Path | None:
    package = importlib.util.find_spec("emulation_layer")
    return Path(package.origin).parent / "deploy" if package and package.origin else None


def _driver() -> str | None:
    """The user's choice, or else lavapipe, which needs no GPU and gives the same result everywhere."""
    if (chosen := os.environ.get("VK_ICD_FILENAMES")) is not None:
        return chosen if any(Path(file).is_file() for file in chosen.split(os.pathsep)) else None
    return next((str(file) for folder in _DRIVER_FOLDERS for file in sorted(Path(folder).glob("lvp_icd*.json"))), None)


def available() -> bool:
    return bool(_layer() and _driver())


def library_path() -> dict[str, str]:
    """The dynamic loader reads this only when a process starts."""
    if not (layer := _layer()):
        return {}
    return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, (os.environ.get("LD_LIBRARY_PATH"), str(layer / "lib"))))}


def environment() -> dict[str, str]:
    layer, driver = _layer(), _driver()
    assert layer and driver
    manifests = [next(layer.rglob(f"VkLayer_{name}.json")) for name in ("Graph", "Tensor")]
    return {
        "VK_LAYER_PATH": os.pathsep.join(map(str, manifests)),
        "VK_INSTANCE_LAYERS": "VK_LAYER_ML_Graph_Emulation:VK_LAYER_ML_Tensor_Emulation",
        "VK_ICD_FILENAMES": driver,
    }
