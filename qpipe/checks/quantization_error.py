"""How much did quantization lose?"""

from collections.abc import Iterator

from pydantic import PositiveInt

from qpipe.checks._advice import more_precision, wider_activations
from qpipe.checks._base import Check, Evidence, Finding, Skip
from qpipe.checks.accuracy import Accuracy
from qpipe.checks.float_model import is_at_chance
from qpipe.facts import Origin
from qpipe.facts.model import ExportFacts
from qpipe.facts.numerics import BaselineFacts, MeasureFacts, RunFacts, Stretch
from qpipe.facts.precision import RecoveryFacts

_FEWEST_STEPS = 8


class QuantizationError(Check):
    """The quantized graph is close to the float one, in each output and in each concatenated part of one.

    Parts count separately because one scale serves a whole output: beside pixel coordinates, probabilities round to
    zero while the output as a whole looks exact. Under `error_db` the finding is an error, unless accuracy holds
    and that shows something: on `min_samples` or more, for a float model that beats chance, and for an output without
    which accuracy would not hold. Indices and masks are judged by the scores that they are chosen from.

    A model with state is also judged by the last steps of its sequences alone.

    Without evaluation data, recovered weights are also judged on the calibration samples that they were not fitted to.

    The hint says whether weights or activations are to blame, and `qpipe trace` finds the layers that lose the most.
    Return tensors of very different ranges as separate outputs.
    """

    name = "quantization-error"

    warning_db: float = 20
    """The SQNR under which it warns."""
    error_db: float = 10
    """The SQNR under which it is an error."""
    min_samples: PositiveInt = 50
    """How many labelled samples it takes for accuracy to excuse an error."""

    @property
    def least_db(self) -> float | None:
        """For it to find nothing."""
        return None if self.severity == "off" else self.warning_db

    def run(self, evidence: Evidence) -> Iterator[Finding]:
        if not evidence.spec.quantization:
            raise Skip("nothing is quantized")
        if evidence[ExportFacts].quantized:
            raise Skip("the model came quantized, so there is no float one to compare with")
        measured, shipped = evidence[MeasureFacts], evidence.get(RunFacts)
        wider = f", or try {setting}" if (setting := wider_activations(evidence)) else ""
        recovery = evidence.get(RecoveryFacts)
        # Recovered weights flatter themselves on the samples that they were fitted to.
        unfitted = recovery.fidelity if recovery and recovery.layers and not measured.held_out else None
        for index, output in enumerate(measured.outputs):
            sqnr, subject = output.sqnr_db, f'quantized output "{output.name}"'
            if output.is_choice:
                subject = f'what output "{output.name}" is chosen from'
            elif shipped and shipped.outputs and (run := shipped.outputs[index]).worst.steps <= run.worst.rounding:
                sqnr = min(sqnr, run.float_sqnr_db)  # rounding in the kernels is part of quantizing
            if unfitted:
                sqnr = min(sqnr, unfitted.outputs_db[index])
            if sqnr < self.warning_db:
                hint = more_precision(evidence)
                yield self._finding(subject, sqnr, hint, excused=self._accuracy_excuses(index, evidence))
            elif lost := sorted((x for x in output.parts if x.sqnr_db < self.warning_db), key=lambda x: x.sqnr_db):
                others = f", the worst of {len(lost)}," if len(lost) > 1 else ""
                subject = f"the part {output.name}{lost[0].where}{others}"
                hint = f"it shares one scale with larger values: return it as an output of its own{wider}"
                yield self._finding(subject, lost[0].sqnr_db, hint, lost[0].origin)
        if shipped and all(x.float_sqnr_db >= self.warning_db for x in shipped.outputs if not x.is_choice):
            yield from self._drift(shipped.growth, wider)

    def _drift(self, growth: list[Stretch], wider: str) -> Iterator[Finding]:
        """A few last steps are too noisy to go by."""
        late = [x for x in growth[1:] if x.last - x.first >= _FEWEST_STEPS]
        if late and late[-1].sqnr_db < min(self.warning_db, growth[0].sqnr_db):
            subject = f"in steps {late[-1].first:,} to {late[-1].last:,} of a sequence, the program"
            yield self._finding(subject, late[-1].sqnr_db, f"its state gathers error: reset it more often{wider}")

    def _finding(
        self, subject: str, sqnr: float, hint: str, origin: Origin | None = None, excused: bool = False
    ) -> Finding:
        return Finding(
            severity="error" if sqnr < self.error_db and not excused else "warning",
            message=f"{subject} is only {sqnr:.1f} dB from the float model",
            why=f"its error is {min(10 ** (-sqnr / 20), 99):.0%} of its size",
            hint=hint,
            origin=origin,
        )

    def _accuracy_excuses(self, output: int, evidence: Evidence) -> bool:
        model, measured, accuracy = evidence[BaselineFacts], evidence[MeasureFacts], Accuracy.of(evidence.spec)
        if not model.score or model.samples < self.min_samples or is_at_chance(model):
            return False
        is_measured = not accuracy.holds(measured, model.score.without[output])
        return is_measured and accuracy.holds(measured, measured.quantized_score)
