"""The targets, one module for each family. Whatever the driver knows of a backend, it asks here."""

import functools
from collections.abc import Iterable

from qpipe import plugins
from qpipe.targets import cortex_m, ethos_u, portable, tosa, vgf, xnnpack
from qpipe.targets.base import Capabilities, DelegateKind, KernelLibrary, Target
from qpipe.targets.family import Family

__all__ = ["Capabilities", "DelegateKind", "Target"]

FAMILIES = (ethos_u.EthosU(), cortex_m.CortexM(), tosa.Tosa(), vgf.Vgf(), xnnpack.Xnnpack(), portable.Portable())
BUILT_IN = {target.name: target for family in FAMILIES for target in family.targets}
KERNEL_LIBRARIES = tuple(library for family in FAMILIES for library in family.kernels)
_UNKNOWN = Family()


@functools.cache
def targets() -> dict[str, Target]:
    return BUILT_IN | {target.name: target for target in plugins.load("targets")}


def built_in(name: str) -> Target | None:
    """It need not be listed, since TOSA's extensions come in any combination."""
    return next(filter(None, (family.find(name) for family in FAMILIES)), None)


def find(name: str) -> Target | None:
    return targets().get(name) or built_in(name)


def family_of(target: Target) -> Family:
    return next((family for family in FAMILIES if family.name == target.family), _UNKNOWN)


def delegate_of(target: Target) -> DelegateKind | None:
    return target.delegate_kind or family_of(target).delegate


def foreign_delegates(target: Target, ids: Iterable[str]) -> list[str]:
    """Those that the target does not have, as far as is known."""
    if not (own := delegate_of(target)):
        return [] if family_of(target) is _UNKNOWN else sorted(set(ids))
    return sorted(set(ids) - {own.id})


@functools.cache
def delegate_kinds() -> dict[str, DelegateKind]:
    return {kind.id: kind for target in targets().values() if (kind := delegate_of(target))}


def delegate_kind(id: str) -> DelegateKind:
    """One that no target declares has no support, so it can be neither read nor run."""
    return delegate_kinds().get(id) or DelegateKind(id)


def estimator(ids: Iterable[str]) -> str:
    """Whom to credit with the cycles of some delegates."""
    names = [kind.estimator for kind in map(delegate_kind, ids) if kind.estimator]
    return " and ".join(dict.fromkeys(names)) or "the backend"


def kernel_library(op: str) -> KernelLibrary | None:
    return next((library for library in KERNEL_LIBRARIES if library.has(op)), None)
