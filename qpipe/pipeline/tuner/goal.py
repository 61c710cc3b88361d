"""Searches equivalent programs for the one that serves the spec's goal best.

The search changes one setting at a time and keeps what helps. Candidates are only estimated, which is quick. The best
is then compiled and checked in full, since a repair of its command stream may cost what it had gained.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from qpipe.checks.budget import Budget
from qpipe.facts.program import ProgramFacts
from qpipe.facts.search import GoalChoice, GoalTrial, SearchFacts
from qpipe.fixes import catalog
from qpipe.pipeline import profile, steps
from qpipe.pipeline.builder import Build
from qpipe.pipeline.graph import Step
from qpipe.pipeline.tuner.trials import SearchTrials, TrialBuild
from qpipe.spec.sections import Goal

_MOST_TRIALS = 30
_MOST_FINALISTS = 3
_THREADS = 4
_IDLE = "its pattern does not occur"
_DEFAULT = GoalChoice()


class GoalSearch(SearchTrials[GoalChoice, TrialBuild]):
    label = "search"
    judges_model = False

    def __init__(self, base: Build, goal: Goal) -> None:
        super().__init__(base)
        self.goal = goal
        undecided = catalog.undecided(self.spec, profile.for_lowering(self.spec))
        self._fixes = [fix.name for fix in undecided if fix.searched]
        self._taking_ram = sorted(fix.name for fix in undecided if fix.takes_ram)
        self._scratches: set[int] = set()
        self._finalists: set[GoalChoice] = set()

    def run(self) -> SearchFacts:
        self._try([_DEFAULT])
        if not self.tried[_DEFAULT].program:  # Vela may crash on a graph until it has been repaired
            self._compile_finalist(_DEFAULT)
        while self.tried[_DEFAULT].program and self._improve():
            pass
        while (best := self._best()) not in self._finalists:
            self._compile_finalist(best)
        default, chosen = self.tried[_DEFAULT], self.tried[best]
        before, after = default.figures, chosen.figures
        gain = 1 - after[self.goal] / before[self.goal] if before and after and before[self.goal] else None
        added = {*chosen.program.operators} - {*default.program.operators} if chosen.program and default.program else ()
        trials = [
            GoalTrial(choice=choice, figures=x.figures, over_budget=x.over_budget, problem=x.problem)
            for choice, x in self.tried.items()
        ]
        return SearchFacts(goal=self.goal, chosen=best, trials=trials, gain=gain, added_kernels=sorted(added))

    def _improve(self) -> bool:
        """Tries each kind of change once, and returns whether any helped."""
        start, target = self._best(), self.spec.target
        self._try(start.but(**changes) for changes in target.family.strategies(target))
        self._try(self._more_fixes(self._best()))
        self._try(self._fewer_fixes(self._best()))
        self._try(self._best().but(**changes) for changes in target.family.memory_limits(target, self._scratches))
        return self._best() != start

    def _more_fixes(self, best: GoalChoice) -> Iterator[GoalChoice]:
        useless = {fix for choice, trial in self.tried.items() if trial.problem == _IDLE for fix in choice.fixes}
        for fix in (name for name in self._fixes if name not in useless):
            yield best.but(fixes=tuple(name for name in self._fixes if name == fix or name in best.fixes))

    def _fewer_fixes(self, best: GoalChoice) -> Iterator[GoalChoice]:
        trial = self.tried[best]
        if trial.program and (self.goal == "ram" or trial.over_budget):
            ran = {repair.fix for repair in trial.build.need(steps.lower).repairs}
            yield from (best.but(disabled=(*best.disabled, name)) for name in self._taking_ram if name in ran)

    def _try(self, choices: Iterable[GoalChoice]) -> None:
        """Takes the results in order, so that neither the number of cores nor the cache decides anything."""
        new = [choice for choice in choices if choice not in self.tried][: _MOST_TRIALS - len(self.tried)]
        step = steps.serialize if _DEFAULT in self._finalists else steps.estimate
        with ThreadPoolExecutor(_THREADS) as threads:
            for choice, trial in zip(new, threads.map(lambda x: self._run_trial(x, step), new), strict=True):
                self.tried[choice] = trial
                self.announce(choice, f"{choice}: {self._outcome(trial)}")
                if trial.program and trial.program.estimates and not choice.vela_flags:
                    self._scratches.add(trial.program.fast_scratch_bytes or trial.program.scratch_bytes)

    def _compile_finalist(self, choice: GoalChoice) -> None:
        self.tried[choice] = trial = self._run_trial(choice, steps.serialize)
        self._finalists.add(choice)
        if trial.problem:
            self.base.session.progress.say(f"search: {choice} is dropped: {trial.problem}")

    def _run_trial(self, choice: GoalChoice, step: Step[ProgramFacts]) -> TrialBuild:
        trial = TrialBuild(self.build(choice))
        if program := trial.compile(step):
            error = trial.first_error(Budget) if step is steps.serialize else None
            applied = {repair.fix for repair in (*trial.build.need(steps.lower).repairs, *program.repairs)}
            trial.problem = error or (None if applied.issuperset(choice.fixes) else _IDLE)
        return trial

    def _best(self) -> GoalChoice:
        """Breaks ties by the other figures, and then by the fewest changes."""
        eligible = self.tried if len(self._finalists) < _MOST_FINALISTS else {*self._finalists, _DEFAULT}
        ranks = {
            choice: (trial.over_budget, cost[self.goal], cost.cycles, cost.ram, cost.flash, len(choice.parts))
            for choice, trial in self.tried.items()
            if (cost := trial.figures) and not trial.problem and choice in eligible
        }
        return min(ranks, key=ranks.__getitem__, default=_DEFAULT)

    def _outcome(self, trial: TrialBuild) -> str:
        if trial.problem or not trial.figures:
            return trial.problem or ""
        return f"{self.goal} {trial.figures[self.goal]:,}" + (", over budget" if trial.over_budget else "")
