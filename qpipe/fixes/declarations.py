"""Holds what a pass declares as plain data, which the driver can read without importing the pass and torch with it."""

import inspect
from collections.abc import Set
from typing import Any, Self

from qpipe.facts import Facts
from qpipe.fixes import Pass
from qpipe.targets import Capabilities


class Option(Facts):
    default: str
    doc: str = ""


class Declaration(Facts):
    """Records the attributes of a pass, which `Pass` describes."""

    name: str
    reference: str
    kind: str = Pass.kind
    point: str
    targets: tuple[str, ...] = ()
    requires: tuple[str, ...] = ()
    satisfies: str | None = None
    exact: bool = True
    float_builds: bool = False
    essential: bool = False
    searched: bool = False
    takes_ram: bool = False
    after: tuple[str, ...] = ()
    before: tuple[str, ...] = ()
    options: dict[str, Option] = {}
    doc: str = ""

    @classmethod
    def of(cls, declaring: type[Pass[Any]], reference: str) -> Self:
        declared = {key: getattr(declaring, key) for key in _DECLARED}
        options = {key: Option(default=repr(getattr(declaring, key))) for key in option_names(declaring)}
        return cls(reference=reference, doc=inspect.getdoc(declaring) or "", options=options, **declared)


_DECLARED = inspect.get_annotations(Pass).keys()


def option_names(declaring: type) -> list[str]:
    annotated = {key: x for owner in reversed(declaring.__mro__) for key, x in inspect.get_annotations(owner).items()}
    public = (key for key in annotated if hasattr(declaring, key) and key not in _DECLARED and not key.startswith("_"))
    return [key for key in public if "ClassVar" not in str(annotated[key])]


def suits(declared: Declaration | Pass[Any], traits: Set[str], target: Capabilities) -> bool:
    """Tells whether a pass runs for a target."""
    is_named = not declared.targets or not traits.isdisjoint(declared.targets)
    return is_named and set(declared.requires) <= set(target.features)
