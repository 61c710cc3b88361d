"""Takes each precision only as far as the search asks: measured on calibration samples, estimated, or judged."""

import math
from dataclasses import dataclass
from functools import cached_property

from qpipe.checks import Finding
from qpipe.checks.accuracy import Accuracy
from qpipe.checks.budget import Budget
from qpipe.checks.quantization_error import QuantizationError
from qpipe.checks.saturation import Saturation
from qpipe.facts.numerics import MeasureFacts
from qpipe.facts.precision import Attempt, Fidelity, Precision
from qpipe.facts.program import ProgramFacts
from qpipe.pipeline import steps
from qpipe.pipeline.builder import Build
from qpipe.pipeline.graph import Step
from qpipe.pipeline.tuner.candidates import Candidate, PrecisionCandidates
from qpipe.pipeline.tuner.trials import SearchTrials, TrialBuild, describe


@dataclass(kw_only=True)
class PrecisionTrial(TrialBuild):
    fidelity: Fidelity
    is_screened: bool = False
    is_judged: bool = False
    score: float | None = None
    judged_db: float = math.inf
    inaccuracy: Finding | None = None

    @property
    def is_too_inaccurate(self) -> bool:
        return bool(self.inaccuracy and self.inaccuracy.severity == "error")

    @property
    def fits(self) -> bool:
        return bool(self.program) and not self.over_budget and not self.problem


def gravest_inaccuracy(build: Build) -> Finding | None:
    """Finds what more bits may mend. A tensor that reaches infinity comes from a divisor that was rounded to 0."""
    measured, names = build.evidence.get(MeasureFacts), [Accuracy.name, QuantizationError.name]
    if measured and not all(math.isfinite(end) for tensor in measured.clipping for end in tensor.seen):
        names.append(Saturation.name)
    found = (x for x in build.verdict().findings if x.check in names)
    return min(found, key=lambda x: x.severity != "error", default=None)


class PrecisionTrials(SearchTrials[Candidate, PrecisionTrial]):
    label = "precision"
    judges_model = True

    @cached_property
    def candidates(self) -> PrecisionCandidates:
        ranking = steps.rank_activations if self.spec.widens_by_need else steps.rank
        return PrecisionCandidates(self.build(Precision.plain(self.spec)).need(ranking), self.spec)

    def measure(self, candidate: Candidate) -> PrecisionTrial:
        if candidate not in self.tried:
            build = self.build(self.candidates.precision(candidate))
            fidelity = build.need(steps.recover).fidelity
            assert fidelity
            self.tried[candidate] = PrecisionTrial(build, fidelity=fidelity)
            self._announce(candidate, f"{fidelity.sqnr_db:.1f} dB on calibration samples")
        return self.tried[candidate]

    def estimate(self, candidate: Candidate) -> PrecisionTrial:
        trial = self.measure(candidate)
        if not (trial.program or trial.problem):
            self._compile(candidate, steps.estimate)
            size = f"{self.size(candidate):,} bytes" + (", over budget" if trial.over_budget else "")
            self._announce(candidate, trial.problem or size)
        return trial

    def screen(self, candidate: Candidate) -> PrecisionTrial:
        """Runs the checks of accuracy on a candidate's quantized graph."""
        if not (trial := self.measure(candidate)).is_screened:
            trial.is_screened, measured = True, trial.build.need(steps.measure)
            trial.score, trial.judged_db = measured.quantized_score, min(x.judged_db for x in measured.outputs)
            trial.inaccuracy = self.project.check(Accuracy).shortfall(measured) or gravest_inaccuracy(trial.build)
        return trial

    def judge(self, candidate: Candidate) -> PrecisionTrial:
        """Runs all checks on a candidate. One that is inaccurate as a quantized graph is not compiled."""
        if (trial := self.screen(candidate)).is_judged:
            return trial
        trial.is_judged = True
        if not trial.inaccuracy:
            self._compile(candidate, steps.serialize)
        if trial.program and not trial.inaccuracy:
            if self.spec.verify.enabled:
                trial.score = trial.build.need(steps.evaluate).score
            trial.inaccuracy = gravest_inaccuracy(trial.build)
            trial.problem = trial.first_error(Accuracy, QuantizationError, Budget) or trial.problem
        self._announce(candidate, self.record(candidate).problem or "accurate enough")
        return trial

    def _compile(self, candidate: Candidate, step: Step[ProgramFacts]) -> None:
        trial = self.tried[candidate]
        if (
            (program := trial.compile(step))
            and candidate.widened
            and program.cpu_operators
            and self.spec.target.kind.delegates
        ):
            narrow = self.estimate(Candidate(candidate.bits)).program
            if narrow and program.cpu_operators > narrow.cpu_operators:
                trial.problem = "its 16-bit layers leave more work to the CPU"

    def size(self, candidate: Candidate) -> int:
        """Predicts the .pte's size. The ranking gives the weights' part, and the nearest compiled program the rest."""
        own = self.candidates.bytes
        built = {x: trial.program.bytes for x, trial in self.tried.items() if trial.program}
        nearest = min(built, key=lambda x: (x != candidate, abs(own(x) - own(candidate))), default=None)
        return own(candidate) + (built[nearest] - own(nearest) if nearest else 0)

    def record(self, candidate: Candidate) -> Attempt:
        trial = self.tried[candidate]
        return Attempt(
            weight_bits=round(self.candidates.mean_bits(candidate), 2),
            wide_tensors=self.candidates.wide_tensors(candidate),
            is_uniform=self.candidates.is_uniform(candidate),
            pte_bytes=self.size(candidate),
            fidelity=trial.fidelity,
            figures=trial.figures,
            over_budget=trial.over_budget,
            score=trial.score,
            problem=trial.problem or (trial.inaccuracy and describe(trial.inaccuracy)),
        )

    def _announce(self, candidate: Candidate, news: str) -> None:
        self.announce(candidate, f"{self.record(candidate)}: {news}")
