"""Try precisions, each only as far as is asked: on calibration samples, for its figures, or against every check."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from qpipe.checks import Finding
from qpipe.checks.accuracy import Accuracy
from qpipe.checks.budget import Budget
from qpipe.checks.quantization_error import QuantizationError
from qpipe.errors import Killed, StageError
from qpipe.facts.precision import Attempt, Fidelity, Precision
from qpipe.facts.program import ProgramFacts
from qpipe.facts.search import Figures
from qpipe.host.disk import Full
from qpipe.pipeline import steps
from qpipe.pipeline.failures import TimeLimit
from qpipe.pipeline.ladder import Ladder, Rung
from qpipe.pipeline.project import Project
from qpipe.pipeline.search import Variant


@dataclass
class Known:
    variant: Variant
    fidelity: Fidelity
    is_sketched: bool = False
    program: ProgramFacts | None = None
    over_budget: float = 0
    is_judged: bool = False
    score: float | None = None
    judged_db: float = math.inf
    inaccuracy: Finding | None = None
    """The gravest of what `accuracy` and `quantization-error` say."""
    problem: str | None = None

    @property
    def is_refused(self) -> bool:
        """For its accuracy."""
        return bool(self.inaccuracy and self.inaccuracy.severity == "error")

    @property
    def fits(self) -> bool:
        return bool(self.program) and not self.over_budget and not self.problem


class Attempts:
    def __init__(
        self, project: Project, ladder: Ladder, variant: Callable[[Precision], Variant], say: Callable[[str], None]
    ) -> None:
        self._spec, self._ladder, self._variant, self._say = project.spec, ladder, variant, say
        self._budget, self._accuracy = project.check(Budget), project.check(Accuracy)
        self.known: dict[Rung, Known] = {}

    def appraise(self, rung: Rung) -> Known:
        if rung not in self.known:
            variant = self._variant(self._ladder.precision(rung))
            fidelity = variant.need(steps.recover).fidelity
            assert fidelity
            self.known[rung] = Known(variant, fidelity)
            self._tell(rung, f"{fidelity.sqnr_db:.1f} dB on calibration samples")
        return self.known[rung]

    def sketch(self, rung: Rung) -> Known:
        if (known := self.appraise(rung)).is_sketched:
            return known
        known.is_sketched = True
        self._build(rung, lambda: known.variant.need(steps.sketch))
        self._tell(rung, known.problem or f"{self.size(rung):,} bytes" + (", over budget" if known.over_budget else ""))
        return known

    def judge(self, rung: Rung) -> Known:
        """One that fails as a quantized graph is not built."""
        if (known := self.appraise(rung)).is_judged:
            return known
        known.is_judged, measured = True, known.variant.need(steps.measure)
        known.score, known.inaccuracy = measured.quantized_score, _inaccuracy(known.variant)
        known.judged_db = min(output.judged_db for output in measured.outputs)
        if shortfall := self._accuracy.shortfall(measured):
            known.inaccuracy = shortfall
        if not known.inaccuracy:
            known.is_sketched = True
            self._build(rung, lambda: known.variant.need(steps.serialize))
        if known.program and not known.inaccuracy:
            if self._spec.verify.enabled:
                known.score = known.variant.need(steps.evaluate).score
            errors = [x for x in known.variant.verdict().findings if x.severity == "error"]
            others = (x for x in errors if x.check not in (Accuracy.name, QuantizationError.name, Budget.name))
            known.inaccuracy, known.problem = _inaccuracy(known.variant), next(map(_text, others), known.problem)
        self._tell(rung, known.problem or (_text(known.inaccuracy) if known.inaccuracy else "accurate enough"))
        return known

    def _build(self, rung: Rung, build: Callable[[], ProgramFacts]) -> None:
        known = self.known[rung]
        try:
            known.program = program = build()
        except (Killed, Full, TimeLimit):
            raise  # they say nothing of the precision
        except StageError as error:
            known.problem = error.message
            return
        known.over_budget = self._budget.excess(program, self._spec.target)
        if rung.widened and program.cpu_operators:
            narrow = self.sketch(Rung(rung.bits)).program
            if narrow and program.cpu_operators > narrow.cpu_operators:
                known.problem = "its 16-bit layers leave more work to the CPU"

    def size(self, rung: Rung) -> int:
        """Of the .pte. Vela's encoder gives the weights' part, and the nearest program that was built the rest."""
        own = self._ladder.bytes
        built = {x: known.program.bytes for x, known in self.known.items() if known.program}
        nearest = min(built, key=lambda x: (x != rung, abs(own(x) - own(rung))), default=None)
        return own(rung) + (built[nearest] - own(nearest) if nearest else 0)

    def record(self, rung: Rung) -> Attempt:
        known = self.known[rung]
        return Attempt(
            weight_bits=round(self._ladder.mean_bits(rung), 2),
            wide_tensors=rung.widened,
            pte_bytes=self.size(rung),
            fidelity=known.fidelity,
            figures=known.program and Figures.of(known.program),
            over_budget=known.over_budget,
            score=known.score,
            problem=known.problem or (known.inaccuracy and _text(known.inaccuracy)),
        )

    def _tell(self, rung: Rung, news: str) -> None:
        self._say(f"precision {list(self.known).index(rung) + 1}: {self.record(rung)}: {news}")


def _inaccuracy(variant: Variant) -> Finding | None:
    found = (x for x in variant.verdict().findings if x.check in (Accuracy.name, QuantizationError.name))
    return min(found, key=lambda x: x.severity != "error", default=None)


def _text(finding: Finding) -> str:
    return f"{finding.check}: {finding.message}"
