"""Settles what a spec leaves open, by building candidates: first the precision, and then the goal."""

from dataclasses import dataclass

from qpipe.errors import Interruption, StageError, UsageError
from qpipe.facts.precision import Precision, PrecisionFacts
from qpipe.facts.search import GoalChoice, SearchFacts
from qpipe.pipeline import steps
from qpipe.pipeline.builder import Build
from qpipe.pipeline.tuner.goal import GoalSearch
from qpipe.pipeline.tuner.precision import PrecisionSearch
from qpipe.pipeline.tuner.precision_trials import PrecisionTrials, gravest_inaccuracy
from qpipe.pipeline.tuner.widening import WideningSearch
from qpipe.spec.sections import Goal


@dataclass
class Tuner:
    build: Build
    """Each search replaces this with its winner. After an error, it is the build whose log to show."""
    locked_precision: Precision | None = None
    locked_goal: GoalChoice | None = None
    is_locked: bool = False
    """A lock file has settled everything, by those choices or by having none."""

    def tune(self) -> Build:
        """Returns the winning build, ready to be verified. A model that already fails a check is not searched."""
        spec = self.build.spec
        if self.build.strict and not spec.verify.enabled:
            where = self.build.project.tree.nearest(("verify",)).location
            hint = "a program that has not been run cannot pass every check; remove one of the two"
            raise UsageError("--strict and `verify: off` exclude each other", hint=hint, location=where)
        try:
            if "auto" in spec.schemes and self.build.advance(steps.BEFORE_QUANTIZING):
                self.build = self._with_precision()
            elif spec.widens_by_need and self._needs_widening():
                self.build = self._widened()
            if spec.goal and self.build.advance(steps.BEFORE_LOWERING):
                self.build = self._with_goal(spec.goal)
        except BaseException:
            self.build.remember()
            raise
        return self.build

    def _with_precision(self) -> Build:
        spec, trials = self.build.spec, PrecisionTrials(self.build)
        if self.locked_precision:
            found = PrecisionFacts(chosen=self.locked_precision, is_locked=True)
        elif spec.target.kind.has_precisions:
            found = PrecisionSearch(trials).run()
        else:
            found = PrecisionFacts(chosen=Precision.plain(spec))
        return self._winner(trials, found)

    def _needs_widening(self) -> bool:
        """Builds with 8 bits, as far as a healthy build would go in any case."""
        if self.is_locked:
            return bool(self.locked_precision) and self.build.advance(steps.BEFORE_QUANTIZING)
        self.build.advance(steps.BEFORE_LOWERING)
        if not gravest_inaccuracy(self.build) and not self.build.spec.goal:
            self.build.advance(steps.JUDGED)
        is_measured = steps.measure in self.build.results and not self.build.need(steps.export).quantized
        return is_measured and bool(gravest_inaccuracy(self.build))

    def _widened(self) -> Build:
        trials = PrecisionTrials(self.build.back_at(steps.BEFORE_QUANTIZING))
        if self.locked_precision:
            return self._winner(trials, PrecisionFacts(chosen=self.locked_precision, is_locked=True, by_need=True))
        try:
            with trials.build(Precision.plain(trials.spec, "a16w8")).running(steps.measure):  # which needs no ranking
                search = WideningSearch(trials)
            return self._winner(trials, search.run())
        except Interruption:
            raise
        except StageError as error:  # the verdict on 8 bits still stands
            self.build.session.progress.log(error.log)
            self.build.session.progress.say(f"warning: 16 bits could not be tried, because {error.message}")
            return self.build

    def _winner(self, trials: PrecisionTrials, found: PrecisionFacts) -> Build:
        # The search for a goal goes on from the quantized graph.
        return trials.winner(found, steps.BEFORE_LOWERING if self.build.spec.goal else steps.JUDGED)

    def _with_goal(self, goal: Goal) -> Build:
        search = GoalSearch(self.build, goal)
        found = SearchFacts(goal=goal, chosen=self.locked_goal) if self.locked_goal else search.run()
        return search.winner(found, steps.JUDGED)
