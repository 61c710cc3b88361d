"""Gives each stage only what it needs of a target, so that a change of target runs as little as possible again."""

from qpipe import targets
from qpipe.jobs import Profile
from qpipe.spec.sections import Spec
from qpipe.targets import releases


def for_quantizing(spec: Spec) -> Profile:
    target, family = spec.target.kind, spec.target.family
    return Profile(
        family=target.family,
        backend=target.backend,
        tosa=family.tosa(spec),
        words=(*family.traits(target), *[targets.GENERATED_C] * spec.target.is_standalone),
        capabilities=targets.capabilities_of(target),
    )


def for_lowering(spec: Spec) -> Profile:
    profile = for_quantizing(spec)
    capabilities = profile.capabilities.model_copy(update={"release": spec.target.release})
    return profile.model_copy(
        update={
            "capabilities": capabilities,
            "words": profile.words if capabilities.has_release(releases.NEWEST) else (*profile.words, releases.OLDER),
            "cpu": for_generating(spec) if spec.target.is_standalone and spec.target.kind.npu else None,
            "isa": spec.target.family.lowers_for(spec.target),
        }
    )


def for_generating(spec: Spec) -> Profile:
    """Gives the profile of the core that runs a standalone program's C, which may sit beside an NPU."""
    target = spec.target
    core = target.model_copy(update={"name": target.core}) if target.kind.npu else target
    return for_quantizing(spec.model_copy(update={"target": core}))
