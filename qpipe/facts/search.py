"""Records what the search for a goal tried and chose."""

from typing import Any, Literal, Self

from qpipe.facts import Facts, work
from qpipe.facts.flash import estimate as estimate_flash
from qpipe.facts.program import ProgramFacts
from qpipe.spec.sections import Goal, Spec
from qpipe.spec.target_section import TargetSpec


class GoalChoice(Facts):
    """Holds the settings that a search adds to a spec. None of them changes what the program computes."""

    fixes: tuple[str, ...] = ()
    optimise: Literal["size", "flash"] | None = None
    vela_flags: tuple[str, ...] = ()
    disabled: tuple[str, ...] = ()
    """These fixes are left out, though a build runs them by default."""

    def applied_to(self, spec: Spec) -> Spec:
        lists = {"enable": [*spec.fixes.enable, *self.fixes], "disable": [*spec.fixes.disable, *self.disabled]}
        fixes = spec.fixes.model_copy(update=lists)
        flags = {"vela_flags": [*spec.target.vela_flags, *self.vela_flags]} if self.vela_flags else {}
        target = spec.target.model_copy(update=flags | ({"optimise": self.optimise} if self.optimise else {}))
        return spec.model_copy(update={"fixes": fixes, "target": target})

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    @property
    def parts(self) -> list[str]:
        fixes = *self.fixes, *(f"no {name}" for name in self.disabled)
        return [*fixes, *([f"optimise: {self.optimise}"] if self.optimise else []), *self.vela_flags]

    def __str__(self) -> str:
        return ", ".join(self.parts) or "the default"


class Figures(Facts):
    """Gives a program's cost for each goal."""

    cycles: int
    """One call of each method takes these. Without an estimate, they are `macs` plus 4 times `copied_bytes`."""
    ram: int
    """This is the sum of `ram_bytes` and `runtime_ram_bytes`."""
    flash: int
    """This is `flash_bytes`, or the size of the .pte if there is no microcontroller."""

    @classmethod
    def of(cls, program: ProgramFacts, target: TargetSpec) -> Self:
        estimates = [*(x.cycles for x in program.estimates), *(x.cost.cycles for x in program.methods if x.cost)]
        cycles = sum(estimates) if estimates else work.cost(program)
        size = estimate_flash(program, target) or program.bytes
        return cls(cycles=cycles, ram=program.ram_bytes + program.runtime_ram_bytes, flash=size)

    def __getitem__(self, goal: Goal) -> int:
        return int(getattr(self, goal))


class GoalTrial(Facts):
    choice: GoalChoice
    figures: Figures | None = None
    """A candidate that does not build has none."""
    over_budget: float = 0
    """This sums the shares by which the program exceeds each budget."""
    problem: str | None = None
    """This says why the program cannot be shipped, whatever its figures."""


class SearchFacts(Facts):
    goal: Goal
    chosen: GoalChoice
    trials: list[GoalTrial] = []
    """They are listed in the order tried, with the default first. There are none if the lock file chose."""
    gain: float | None = None
    """The chosen program saves this share of the default's figure."""
    added_kernels: list[str] = []
    """The chosen program calls these, and the default does not."""
