"""What a search for a goal tried, and what it chose."""

from typing import Any, Literal, Self

from qpipe.facts import Facts, work
from qpipe.facts.program import ProgramFacts
from qpipe.spec.sections import Goal, Spec


class GoalChoice(Facts):
    """What a search adds to a spec. None of it changes what the program computes."""

    fixes: tuple[str, ...] = ()
    optimise: Literal["size"] | None = None
    vela_flags: tuple[str, ...] = ()
    disabled: tuple[str, ...] = ()
    """Fixes that a build would otherwise run."""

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
    """One for each goal."""

    cycles: int
    """The NPU's, for a call of each method. Without one, `macs` and four times `copied_bytes`."""
    ram: int
    """`ram_bytes` and `runtime_ram_bytes`."""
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
    """None if it does not build."""
    over_budget: float = 0
    """The share by which it misses its budgets, summed over them."""
    problem: str | None = None
    """Why it cannot be shipped, whatever its figures."""


class SearchFacts(Facts):
    goal: Goal
    chosen: GoalChoice
    trials: list[GoalTrial] = []
    """In the order of trying, from the default on. There are none if the lock file chose."""
    gain: float | None = None
    """The share of the default's figure that the chosen one saves."""
    added_kernels: list[str] = []
    """Those that the chosen one calls and the default does not. Their code takes flash, which no figure counts."""
