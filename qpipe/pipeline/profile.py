"""Split a target into what each stage needs of it, so that a new target re-runs as little as it can."""

from qpipe.jobs import Profile, VelaSettings
from qpipe.spec.sections import Spec
from qpipe.spec.target_section import TargetSpec


def for_quantizing(spec: Spec) -> Profile:
    target, family = spec.target.kind, spec.target.family
    own = target.capabilities or family.capabilities(target)
    return Profile(
        family=target.family,
        backend=target.backend,
        tosa=family.tosa(spec),
        words=family.traits(target),
        capabilities=own.model_copy(update={"features": (*family.features, *own.features)}),
    )


def for_lowering(spec: Spec) -> Profile:
    return for_quantizing(spec).model_copy(update={"isa": spec.target.family.lowers_for(spec.target)})


def vela(target: TargetSpec) -> VelaSettings | None:
    if not target.kind.npu:
        return None
    system_config, memory_mode = target.vela_system()
    return VelaSettings(
        accelerator=target.kind.chip,
        system_config=system_config,
        memory_mode=memory_mode,
        flags=[*target.vela_flags, *(["--optimise=Size"] if target.optimise == "size" else [])],
        config=target.vela_config,
    )
