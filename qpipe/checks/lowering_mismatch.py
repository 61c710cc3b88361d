"""Does the file compute what the quantized graph does?"""

from collections.abc import Iterator

from pydantic import PositiveFloat

from qpipe.checks._base import Check, Evidence, Finding
from qpipe.facts.model import QuantizeFacts
from qpipe.facts.numerics import ConfirmFacts, RunFacts, RunnerFacts


class LoweringMismatch(Check):
    """The serialized program loads, runs, and differs from the quantized graph by rounding only.

    The bytes that ship run on the ExecuTorch runtime, on every evaluation sample, in one unbroken run if the model has
    state. What rounding can explain is measured, not assumed: the quantized graph is run again with its roundings
    nudged, and each element, sample, channel, row and column of each output may be off by three times as much. So a
    fault of a few steps in one channel stands out, and a deep network's accumulated rounding does not.

    `qpipe trace` names the first partition or kernel that diverges; keep that operator on the CPU or in float.
    """

    name = "lowering-mismatch"

    tolerance: PositiveFloat = 1
    """A factor on what rounding can explain."""

    def run(self, evidence: Evidence) -> Iterator[Finding]:
        run, confirmed, board = evidence[RunFacts], evidence.get(ConfirmFacts), evidence.get(RunnerFacts)
        trace = evidence.fix_hint() or "`qpipe trace` names the first partition or kernel that diverges"
        if failure := run.failure or (confirmed and confirmed.failure):
            yield Finding(message=f"the serialized program does not run as it should: {failure}", hint=trace)
        suspect = next((activation.origin for activation in evidence[QuantizeFacts].unfused), None)
        for result in filter(None, (run, board)):
            for output in result.outputs:
                worst = output.worst
                if worst.steps > self.tolerance * worst.rounding:
                    under = f" under {result.engines[0]}" if result is board else ""
                    amount, sqnr = f"{worst.steps:.3g} steps {worst.where}", f"{output.quantized_sqnr_db:.1f} dB"
                    yield Finding(
                        message=f'the serialized program{under} gets "{output.name}" wrong, by {amount}',
                        why=f"rounding explains {worst.rounding:.2g} steps; it is {sqnr} from the quantized graph",
                        hint="compare the runner's firmware with the spec's target" if under else trace,
                        origin=suspect,
                    )
