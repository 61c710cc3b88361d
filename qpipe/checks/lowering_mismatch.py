from collections.abc import Iterator

from pydantic import PositiveFloat

from qpipe.checks._base import Check, Evidence, Finding, Skip
from qpipe.checks.export_mismatch import ExportMismatch
from qpipe.facts.board import BoardFacts
from qpipe.facts.model import QuantizeFacts
from qpipe.facts.numerics import ConfirmFacts, RunFacts, RunnerFacts, ShippedOutput

_WARNING_DB = 20


class LoweringMismatch(Check):
    """The .pte loads, runs, and differs from the quantized PyTorch graph by rounding only.

    The bytes that you will ship run on the ExecuTorch runtime, on every evaluation sample, in one unbroken run if the
    model has state. The check measures how much rounding can explain: it runs the quantized graph again with each
    rounding slightly disturbed. Each element, sample, channel, row and column of each output may then be off by three
    times as much as in those runs. So a fault of a few quantization steps in one channel stands out, and the rounding
    that accumulates in a deep network does not. An index or a mask has to be exact wherever rounding cannot change it.
    [Detections](../detectors.md#how-detections-are-compared) are compared as sets, with the same allowance.

    If rounding explains more than a quarter of an output, a fault could hide in it. The check is then skipped and says
    so, or warns if the output's signal-to-noise ratio (SQNR) against the quantized graph is under 20 dB. An SQNR under
    `min_db` is always an error.

    `qpipe trace` names the first partition or kernel that diverges. Keep that operator on the CPU or in float.
    """

    name = "lowering-mismatch"

    tolerance: PositiveFloat = 1
    """The error that rounding can explain is multiplied by this."""
    min_db: float = 12
    """Each output has to reach this SQNR against the quantized graph, however much rounding explains."""

    def run(self, evidence: Evidence) -> Iterator[Finding]:
        run, confirmed, board = evidence[RunFacts], evidence.get(ConfirmFacts), evidence.get(BoardFacts)
        results = [x for x in (run, evidence.get(RunnerFacts), board and board.if_unjudged) if x]
        trace = evidence.fix_hint() or "`qpipe trace` names the first partition or kernel that diverges"
        if failure := run.failure or (confirmed and confirmed.failure):
            yield Finding(message=f"the serialized program does not run as it should: {failure}", hint=trace)
        suspect = next((activation.origin for activation in evidence[QuantizeFacts].unfused), None)
        for result in results:
            subject = "the serialized program" + ("" if result is run else f" under {result.engines[0]}")
            hint = trace if result is run else "compare the runner's firmware with the spec's target"
            for output in result.outputs:
                if finding := self._judge(output, subject, hint):
                    yield finding.model_copy(update={"origin": suspect})
        if unsure := [x for result in results for x in result.outputs if x.detections and not x.detections.certain]:
            raise Skip(f'no detection in "{unsure[0].name}" is clear of near ties, so none could be judged')
        if blind := [x for result in results for x in result.outputs if _is_blind(x)]:
            raise Skip(f'rounding is too large to judge "{blind[0].name}": it explains {blind[0].allowance:.0%} of it')

    def _judge(self, output: ShippedOutput, subject: str, hint: str) -> Finding | None:
        worst, sqnr = output.worst, output.quantized_sqnr_db
        if _matches_its_runtime(output):
            return None
        if (found := output.detections) and found.faults:
            why = f"no near tie explains that; {found.faults:,} of {found.detections:,} detections differ so"
            return Finding(message=f'{subject} gets "{output.name}" wrong, {found.first_fault}', why=why, hint=hint)
        if worst.steps > self.tolerance * worst.rounding:
            if output.is_choice:
                amount, why = worst.where, "the scores that it is chosen from are too far from a tie for rounding"
            else:
                amount = f"by {worst.steps:.3g} steps {worst.where}"
                why = f"rounding explains {worst.rounding:.2g} steps; it is {sqnr:.1f} dB from the quantized graph"
            return Finding(message=f'{subject} gets "{output.name}" wrong, {amount}', why=why, hint=hint)
        if not output.is_choice and (sqnr < self.min_db or (_is_blind(output) and sqnr < _WARNING_DB)):
            return Finding(
                severity="error" if sqnr < self.min_db else "warning",
                message=f'{subject} gives "{output.name}" only {sqnr:.1f} dB from the quantized graph',
                why=f"rounding is too large to tell from a fault: it explains {output.allowance:.0%} of the output",
                hint=hint,
            )
        return None


def _is_blind(output: ShippedOutput) -> bool:
    return output.allowance > (0.9 if output.is_choice else 0.25) and not _matches_its_runtime(output)


def _matches_its_runtime(output: ShippedOutput) -> bool:
    """A quantized file's own runtime is a better reference than the graph, which only simulates integers."""
    return output.codes_off is not None and output.codes_off <= ExportMismatch().max_codes
