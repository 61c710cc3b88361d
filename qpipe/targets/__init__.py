"""Finds the families of targets, each in a module of its own. The driver knows a backend only through these."""

import functools
import importlib
import pkgutil
from collections.abc import Iterable

from qpipe import plugins
from qpipe.targets.base import Capabilities, DelegateKind, HostDriver, KernelLibrary, Target
from qpipe.targets.family import Family

__all__ = ["Capabilities", "DelegateKind", "Target"]

_MODULES = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
FAMILIES: tuple[Family, ...] = tuple(module.FAMILY for module in _MODULES if hasattr(module, "FAMILY"))
BUILT_IN = {target.name: target for family in FAMILIES for target in family.targets}
KERNEL_LIBRARIES = tuple(library for family in FAMILIES for library in family.kernels)
GENERATED_C = "generated-c"
"""A fix names the builds for the standalone runtime by this trait, whether or not there is an NPU."""
_UNKNOWN = Family()


@functools.cache
def targets() -> dict[str, Target]:
    return BUILT_IN | {target.name: target for target in plugins.load("targets")}


def built_in(name: str) -> Target | None:
    """Finds a built-in target. It need not be listed, since TOSA's extensions come in any combination."""
    return next(filter(None, (family.find(name) for family in FAMILIES)), None)


def find(name: str) -> Target | None:
    return targets().get(name) or built_in(name)


def under(runtime: str, target: Target) -> Target | None:
    """Gives a target as it is under a runtime, if that can run there."""
    if runtime == family_of(target).runtime:
        return target
    return next(filter(None, (family.adopt(target) for family in FAMILIES if family.runtime == runtime)), None)


def family_of(target: Target) -> Family:
    return next((family for family in FAMILIES if family.name == target.family), _UNKNOWN)


def capabilities_of(target: Target) -> Capabilities:
    own = target.capabilities or family_of(target).capabilities(target)
    return own.model_copy(update={"features": (*family_of(target).features, *own.features)})


def delegate_of(target: Target) -> DelegateKind | None:
    return target.delegate_kind or family_of(target).delegate


def foreign_delegates(target: Target, ids: Iterable[str]) -> list[str]:
    """Lists the delegates that the target does not have, as far as is known."""
    if not (own := delegate_of(target)):
        return [] if family_of(target) is _UNKNOWN else sorted(set(ids))
    return sorted(set(ids) - {own.id})


@functools.cache
def delegate_kinds() -> dict[str, DelegateKind]:
    return {kind.id: kind for target in targets().values() if (kind := delegate_of(target))}


def delegate_kind(id: str) -> DelegateKind:
    """Finds a kind by its id. One that no target declares has no support, so it can be neither read nor run."""
    return delegate_kinds().get(id) or DelegateKind(id)


def estimator(ids: Iterable[str]) -> str:
    """Names the tools that the report credits with the cycles of some delegates."""
    names = [kind.estimator for kind in map(delegate_kind, ids) if kind.estimator]
    return " and ".join(dict.fromkeys(names)) or "the backend"


def kernel_library(op: str) -> KernelLibrary | None:
    return next((library for library in KERNEL_LIBRARIES if library.has(op)), None)


def host_drivers() -> list[HostDriver]:
    return [kind.driver for family in FAMILIES if (kind := family.delegate) and kind.driver]


def runs_natively(kinds: Iterable[DelegateKind]) -> bool:
    """Tells whether this machine has a driver for any of these delegates."""
    return any(kind.driver and kind.driver.is_available() for kind in kinds)
