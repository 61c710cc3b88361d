"""How much did quantization lose?"""

from collections.abc import Iterator

from qpipe.checks._base import Check, Evidence, Finding, Skip
from qpipe.checks.accuracy import Accuracy
from qpipe.facts import Origin
from qpipe.facts.model import ExportFacts
from qpipe.facts.numerics import MeasureFacts, RunFacts


class QuantizationError(Check):
    """The quantized graph is close to the float one, in each output and in each concatenated part of one.

    Parts count separately because one scale serves a whole output: beside pixel coordinates, probabilities round to
    zero while the output as a whole looks exact. Under `error_db` the finding is an error, unless there are labels
    and accuracy holds.

    `qpipe trace` finds the layers that lose the most. Give them 16-bit activations, and return tensors of very
    different ranges as separate outputs.
    """

    name = "quantization-error"

    warning_db: float = 20
    """The SQNR under which it warns."""
    error_db: float = 10
    """The SQNR under which it is an error."""

    def run(self, evidence: Evidence) -> Iterator[Finding]:
        if not evidence.spec.quantization:
            raise Skip("nothing is quantized")
        if evidence[ExportFacts].quantized:
            raise Skip("the model came quantized, so there is no float one to compare with")
        measured, shipped = evidence[MeasureFacts], evidence.get(RunFacts)
        excused = Accuracy.of(evidence.spec).holds(measured, measured.quantized_score)

        def finding(subject: str, sqnr: float, hint: str, origin: Origin | None = None) -> Finding:
            return Finding(
                severity="error" if sqnr < self.error_db and not excused else "warning",
                message=f"{subject} is only {sqnr:.1f} dB from the float model",
                why=f"its error is {min(10 ** (-sqnr / 20), 99):.0%} of its size",
                hint=hint,
                origin=origin,
            )

        wider = ", or try quantizer: {scheme: a16w8}" if "a16w8" in evidence.target.kind.schemes else ""
        for index, output in enumerate(measured.outputs):
            sqnr = output.sqnr_db
            if shipped and shipped.outputs and (run := shipped.outputs[index]).worst.steps <= run.worst.rounding:
                sqnr = min(sqnr, run.float_sqnr_db)  # rounding in the kernels is part of quantizing
            if sqnr < self.warning_db:
                yield finding(
                    f'quantized output "{output.name}"', sqnr, f"find the worst layers with `qpipe trace`{wider}"
                )
                continue
            for part in output.parts:
                if part.sqnr_db < self.warning_db:
                    hint = f"it shares one scale with larger values: return it as an output of its own{wider}"
                    yield finding(f"the part {output.name}{part.where}", part.sqnr_db, hint, part.origin)
