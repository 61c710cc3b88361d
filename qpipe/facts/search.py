"""Records what the search for a goal tried and chose."""

from typing import Any, Literal, Self

from qpipe.facts import Facts, work
from qpipe.facts.program import ProgramFacts
from qpipe.spec.sections import Goal, Spec


class GoalChoice(Facts):
    """Holds the settings that a search adds to a spec. None of them changes what the program computes."""

    fixes: tuple[str, ...] = ()
    optimise: Literal["size"] | None = None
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
    """The NPU takes these for one call of each method. Without an NPU, they are `macs` plus 4 times `copied_bytes`."""
    ram: int
    """This is the sum of `ram_bytes` and `runtime_ram_bytes`."""
    flash: int

    @classmethod
    def of(cls, program: ProgramFacts) -> Self:
        cycles = work.cost(program) if program.npu_cycles is None else sum(x.cycles for x in program.estimates)
        return cls(cycles=cycles, ram=program.ram_bytes + program.runtime_ram_bytes, flash=program.bytes)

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
    """The chosen program calls these, and the default does not. Their code takes flash, which no figure counts."""
