"""Split a target into what each stage needs of it, so that a new target re-runs as little as it can."""

from qpipe.jobs import Profile, VelaSettings
from qpipe.spec.sections import Spec
from qpipe.spec.target_section import TargetSpec


def _tosa(spec: Spec) -> str | None:
    """The TOSA specification, with the extensions that the schemes need, as ExecuTorch spells it."""
    target, quantizer = spec.target, spec.quantization
    if npu := target.kind.npu:
        return f"TOSA-1.0+INT+int16+int4{npu.tosa}"
    if target.kind.family not in ("tosa", "vgf"):
        return None
    default = "tosa-1.0+int" if quantizer else "tosa-1.0+fp"
    parts = (target.name if target.kind.family == "tosa" else target.tosa or default).split("+")
    if quantizer and ("a16w8" in spec.schemes or quantizer.io == "int16"):
        parts.append("int16")
    if "a8w4" in spec.schemes:
        parts.append("int4")
    return "+".join(part.upper() if part in (parts[0], "int", "fp") else part for part in dict.fromkeys(parts))


def for_quantizing(spec: Spec) -> Profile:
    return Profile(family=spec.target.kind.family, backend=spec.target.kind.backend, tosa=_tosa(spec))


def for_lowering(spec: Spec) -> Profile:
    isa = spec.target.instruction_set if spec.target.kind.family == "cortex-m" else None
    return for_quantizing(spec).model_copy(update={"isa": isa})


def vela(target: TargetSpec) -> VelaSettings | None:
    if not target.kind.npu:
        return None
    system_config, memory_mode = target.vela_system()
    return VelaSettings(
        accelerator=target.name,
        system_config=system_config,
        memory_mode=memory_mode,
        flags=[*target.vela_flags, *(["--optimise=Size"] if target.optimise == "size" else [])],
        config=target.vela_config,
    )
