"""Describes the TOSA targets, whose delegates hold their graphs as they are."""

import re
from typing import TYPE_CHECKING

from qpipe.targets.base import ALL_IO, ALL_SCHEMES, Capabilities, DelegateKind, Target
from qpipe.targets.family import Family

if TYPE_CHECKING:
    from qpipe.spec.sections import Spec
    from qpipe.spec.target_section import TargetSpec

_BACKEND = "qpipe.worker.backends.tosa:Tosa"
_EXTENSIONS = {"int": ("int16", "int4", "var", "cf"), "fp": ("bf16", "fp8e4m3", "fp8e5m2", "fft", "var", "cf")}


def is_tosa(name: str) -> bool:
    """Tells whether this is a TOSA version followed by profiles, and by extensions of those profiles."""
    version, *parts = name.split("+")
    profiles = [part for part in parts if part in _EXTENSIONS]
    allowed = {"8k", *profiles, *(extension for profile in profiles for extension in _EXTENSIONS[profile])}
    return bool(re.fullmatch(r"tosa-1\.[01]", version) and profiles) and len(allowed & set(parts)) == len(parts)


def spelled(name: str, spec: "Spec") -> str:
    """Adds the extensions that the spec's schemes need to a specification, and spells it as ExecuTorch does."""
    parts, quantizer = name.split("+"), spec.quantization
    if quantizer and ("a16w8" in spec.schemes or "int16" in (quantizer.io, *spec.interface.dtypes().values())):
        parts.append("int16")
    if "a8w4" in spec.schemes or (quantizer and min(quantizer.all_bits) <= 4):
        parts.append("int4")
    return "+".join(part.upper() if part in (parts[0], "int", "fp") else part for part in dict.fromkeys(parts))


def _target(name: str) -> Target:
    schemes, io = (ALL_SCHEMES, ALL_IO) if "int" in name.split("+") else ((), ("float",))
    return Target(name, "tosa", _BACKEND, schemes, io, runs_float="fp" in name.split("+"), hardware=name)


class TosaFamily(Family):
    name = "tosa"
    features = ("integer-kernels", "integer-only", "tosa-delegate")
    targets = tuple(_target(f"tosa-1.0+{profile}") for profile in ("int", "fp", "int+fp"))
    delegate = DelegateKind("TOSABackend", "qpipe.worker.backends.tosa.delegate:ReferenceModel")

    def find(self, name: str) -> Target | None:
        return _target(name) if is_tosa(name) else None

    def capabilities(self, target: Target) -> Capabilities:
        return Capabilities(lacks=("max_pool1d",), folds_constants=True)

    def tosa(self, spec: "Spec") -> str:
        return spelled(spec.target.kind.chip, spec)

    def validate(self, section: "TargetSpec") -> None:
        if section.kind.hardware or section.kind.backend == _BACKEND:
            self.require_hardware(section.kind)


FAMILY = TosaFamily()
