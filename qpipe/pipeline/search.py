"""Look among equivalent programs for the one that serves the spec's goal best.

It changes one thing at a time and keeps what helps. Candidates are only sketched, which is quick. The best is then
compiled in earnest, since a repair of its stream may cost what it had gained.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from qpipe.cache import keys
from qpipe.checks import Verdict
from qpipe.checks.budget import Budget
from qpipe.errors import Killed, StageError
from qpipe.facts.program import ProgramFacts
from qpipe.facts.search import Figures, GoalChoice, GoalTrial, SearchFacts
from qpipe.fixes import catalog
from qpipe.host.disk import Full
from qpipe.pipeline import profile, steps
from qpipe.pipeline.failures import TimeLimit
from qpipe.pipeline.graph import F, Step
from qpipe.pipeline.project import Project
from qpipe.spec.sections import Goal

_MOST_TRIALS = 30
_MOST_FINALISTS = 3
_SIDE_BY_SIDE = 4
_IDLE = "its pattern does not occur"


class Variant(Protocol):
    """The build with another choice."""

    def need(self, step: Step[F]) -> F: ...

    def verdict(self) -> Verdict: ...


def question(project: Project) -> str:
    """Changes whenever the same quantized model might get another choice."""
    asked = project.spec.model_dump(
        mode="json", include={"goal", "target", "methods", "interface", "fixes", "firmware", "partitioner"}
    )
    return keys.digest([asked, project.check(Budget).model_dump()])


class GoalSearch:
    def __init__(
        self, project: Project, goal: Goal, variant: Callable[[GoalChoice], Variant], say: Callable[[str], None]
    ) -> None:
        self.spec, self.goal, self._variant, self._say = project.spec, goal, variant, say
        self._budget = project.check(Budget)
        undecided = catalog.undecided(self.spec, profile.for_lowering(self.spec))
        self._fixes = [fix.name for fix in undecided if fix.searched]
        self._taking_ram = sorted(fix.name for fix in undecided if fix.takes_ram)
        self._trials: dict[GoalChoice, GoalTrial] = {}
        self._kernels: dict[GoalChoice, set[str]] = {}
        self._scratches: set[int] = set()
        self._in_earnest: set[GoalChoice] = set()

    def run(self) -> SearchFacts:
        self._try([GoalChoice()])
        if not self._trials[GoalChoice()].figures:  # Vela may crash on a graph until it has been repaired
            self._settle(GoalChoice())
        while self._trials[GoalChoice()].figures and self._improve():
            pass
        while (best := self._best()) not in self._in_earnest:
            self._settle(best)
        before, after = (self._trials[choice].figures for choice in (GoalChoice(), best))
        gain = 1 - after[self.goal] / before[self.goal] if before and after and before[self.goal] else None
        added = sorted(self._kernels[best] - self._kernels[GoalChoice()]) if before and after else []
        trials = list(self._trials.values())
        return SearchFacts(goal=self.goal, chosen=best, trials=trials, gain=gain, added_kernels=added)

    def _improve(self) -> bool:
        """One round through all that can be changed."""
        start = self._best()
        for changes in (self._strategies, self._more_fixes, self._fewer_fixes, self._cache_sizes):
            self._try(list(changes(self._best())))
        return self._best() != start

    def _strategies(self, best: GoalChoice) -> Iterator[GoalChoice]:
        return (best.but(**changes) for changes in self.spec.target.family.strategies(self.spec.target))

    def _more_fixes(self, best: GoalChoice) -> Iterator[GoalChoice]:
        idle = (x.choice for x in self._trials.values() if x.problem == _IDLE)
        useless = {fix for choice in idle for fix in choice.fixes}
        for fix in (name for name in self._fixes if name not in useless):
            yield best.but(fixes=tuple(name for name in self._fixes if name == fix or name in best.fixes))

    def _fewer_fixes(self, best: GoalChoice) -> Iterator[GoalChoice]:
        trial = self._trials[best]
        if trial.figures and (self.goal == "ram" or trial.over_budget):
            ran = {repair.fix for repair in self._variant(best).need(steps.lower).repairs}
            optional = (name for name in self._taking_ram if name in ran)
            yield from (best.but(disabled=(*best.disabled, name)) for name in optional)

    def _cache_sizes(self, best: GoalChoice) -> Iterator[GoalChoice]:
        target = self.spec.target
        return (best.but(**changes) for changes in target.family.memory_limits(target, self._scratches))

    def _try(self, choices: Sequence[GoalChoice]) -> None:
        """The results are taken in order, so that neither the number of cores nor the cache decides anything."""
        new = [choice for choice in choices if choice not in self._trials][: _MOST_TRIALS - len(self._trials)]
        step = steps.serialize if GoalChoice() in self._in_earnest else steps.sketch
        with ThreadPoolExecutor(_SIDE_BY_SIDE) as threads:
            for trial, program in threads.map(lambda choice: self._attempt(choice, step), new):
                self._trials[trial.choice] = trial
                self._say(f"search {len(self._trials)}: {trial.choice}: {self._outcome(trial)}")
                if program and program.estimates and not trial.choice.vela_flags:
                    self._scratches.add(program.fast_scratch_bytes or program.scratch_bytes)

    def _settle(self, choice: GoalChoice) -> None:
        self._trials[choice], _ = self._attempt(choice, steps.serialize)
        self._in_earnest.add(choice)
        if problem := self._trials[choice].problem:
            self._say(f"search: {choice} is dropped: {problem}")

    def _attempt(self, choice: GoalChoice, step: Step[ProgramFacts]) -> tuple[GoalTrial, ProgramFacts | None]:
        variant = self._variant(choice)
        try:
            program = variant.need(step)
        except (Killed, Full, TimeLimit):
            raise  # they say nothing of the candidate
        except StageError as error:
            return GoalTrial(choice=choice, problem=error.message), None
        self._kernels[choice] = set(program.operators)
        findings = variant.verdict().findings if step is steps.serialize else []
        problems = [f"{x.check}: {x.message}" for x in findings if x.severity == "error" and x.check != Budget.name]
        applied = {repair.fix for repair in (*variant.need(steps.lower).repairs, *program.repairs)}
        trial = GoalTrial(
            choice=choice,
            figures=Figures.of(program),
            over_budget=self._budget.excess(program, self.spec.target),
            problem=next(iter(problems), None if applied.issuperset(choice.fixes) else _IDLE),
        )
        return trial, program

    def _best(self) -> GoalChoice:
        """Ties go to the other figures, and then to the fewest changes."""
        may_settle = len(self._in_earnest) < _MOST_FINALISTS
        ranks = {
            choice: (
                x.over_budget,
                x.figures[self.goal],
                x.figures.cycles,
                x.figures.ram,
                x.figures.flash,
                len(choice.parts),
            )
            for choice, x in self._trials.items()
            if x.figures and not x.problem and (may_settle or choice in (*self._in_earnest, GoalChoice()))
        }
        return min(ranks, key=ranks.__getitem__, default=GoalChoice())

    def _outcome(self, trial: GoalTrial) -> str:
        if trial.problem or not trial.figures:
            return trial.problem or ""
        return f"{self.goal} {trial.figures[self.goal]:,}" + (", over budget" if trial.over_budget else "")
