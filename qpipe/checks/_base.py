"""Defines what a check is given and what it reports."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Annotated, ClassVar, Literal, TypeVar, cast

from qpipe.facts import Facts, Origin
from qpipe.facts.model import LowerFacts, Placement
from qpipe.facts.program import Instruction
from qpipe.spec.fields import Lower, Section
from qpipe.spec.sections import Spec
from qpipe.spec.target_section import TargetSpec

F = TypeVar("F", bound=Facts)
Severity = Literal["warning", "error"]


class Detail(Facts):
    """Names one of the things behind a finding, such as a layer that loses much or a tensor that takes much RAM."""

    message: str
    origin: Origin | None = None

    def __str__(self) -> str:
        return f"{self.origin}: {self.message}" if self.origin else self.message


class Finding(Facts):
    check: str = ""
    """`judge` fills this in."""
    severity: Severity = "error"
    message: str
    why: str | None = None
    """This says what the problem means on the device."""
    hint: str
    origin: Origin | None = None
    also: list[Origin] = []
    """The finding applies word for word to these places too."""
    details: list[Detail] = []
    method: str | None = None
    """The finding is about this method. If the program has several, `judge` adds the name to the message."""


class Skip(Exception):
    """Ends a check that cannot judge any further. Findings that it has already yielded still count."""


class Evidence:
    """Holds the facts gathered so far. Asking for missing facts with `[]` skips the check."""

    def __init__(self, target: TargetSpec, spec: Spec | None = None) -> None:
        self.target = target
        self._spec = spec
        self._facts: dict[type[Facts], Facts] = {}
        self.why_missing = "it needs the source model"

    def add(self, facts: Facts) -> None:
        self._facts[type(facts)] = facts

    def get(self, kind: type[F]) -> F | None:
        return cast(F | None, self._facts.get(kind))

    def __getitem__(self, kind: type[F]) -> F:
        if (facts := self.get(kind)) is None:
            raise Skip(self.why_missing)
        return facts

    @property
    def is_audit(self) -> bool:
        """Tells whether there is only a .pte and no spec, as in `qpipe check`."""
        return self._spec is None

    @property
    def spec(self) -> Spec:
        if self._spec is None:
            raise Skip(self.why_missing)
        return self._spec

    def fix_hint(self, fix: str | None = None) -> str | None:
        """Says how to turn on a fix, or all fixes. Returns None unless the spec has turned it off."""
        if self._spec is None:
            return None
        fixes = self._spec.fixes
        if not fix:
            return "let qpipe repair known faults with `fixes: auto`" if fixes.disable or not fixes.auto else None
        is_off = fix in fixes.disable or not (fixes.auto or fix in fixes.enable)
        return f'enable the fix "{fix}" with `fixes: auto`' if is_off else None

    def placement(self, instruction: Instruction) -> Placement:
        lowered = self.get(LowerFacts)
        return (lowered.placement(instruction) if lowered else None) or Placement(origins=[])

    def origin(self, instruction: Instruction) -> Origin | None:
        return next(iter(self.placement(instruction).origins), None)


class Check(Section):
    """Tests one property of a build. A subclass's docstring is its manual page, and its fields are its options."""

    name: ClassVar[str]

    severity: Annotated[Literal["off", "warning", "error"], Lower] | None = None
    """All of the check's findings get this severity, instead of the one that the check chooses."""

    @abstractmethod
    def run(self, evidence: Evidence) -> Iterable[Finding]:
        """Yields a finding for each violation."""
