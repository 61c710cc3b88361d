"""Settles what a spec leaves open, by building candidates: first `scheme: auto`, and then the goal."""

from dataclasses import dataclass

from qpipe.errors import UsageError
from qpipe.facts.precision import Precision, PrecisionFacts
from qpipe.facts.search import GoalChoice, SearchFacts
from qpipe.pipeline import steps
from qpipe.pipeline.builder import Build
from qpipe.pipeline.tuner.goal import GoalSearch
from qpipe.pipeline.tuner.precision import PrecisionSearch
from qpipe.pipeline.tuner.precision_trials import PrecisionTrials
from qpipe.spec.sections import Goal


@dataclass
class Tuner:
    build: Build
    """Each search replaces this with its winner. After an error, it is the build whose log to show."""
    locked_precision: Precision | None = None
    locked_goal: GoalChoice | None = None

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
        # The search for a goal goes on from the quantized graph.
        return trials.winner(found, steps.BEFORE_LOWERING if spec.goal else steps.JUDGED)

    def _with_goal(self, goal: Goal) -> Build:
        search = GoalSearch(self.build, goal)
        found = SearchFacts(goal=goal, chosen=self.locked_goal) if self.locked_goal else search.run()
        return search.winner(found, steps.JUDGED)
