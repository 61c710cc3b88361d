import math
from collections.abc import Iterator

from pydantic import Field

from qpipe.checks._advice import wider_ranges
from qpipe.checks._base import Check, Evidence, Finding, Skip
from qpipe.facts.model import ExportFacts
from qpipe.facts.numerics import Clipping, MeasureFacts


class Saturation(Check):
    """No quantized tensor clips a large share of its values on samples that calibration did not see.

    A value outside a tensor's calibrated range becomes the nearest end of the range, and the device reports no error. A
    few clipped outliers are intended; many mean that the calibration data is unlike the real data. Clipping that the
    next operator would do anyway is not counted, and only the first tensor to clip on any path is named.

    Calibrate on more representative samples, or use the `minmax` observer.
    """

    name = "saturation"

    max_share: float = Field(0.05, ge=0, le=1)
    """At most this share of a tensor's values may lie well outside its range."""

    def run(self, evidence: Evidence) -> Iterator[Finding]:
        if not evidence.spec.quantization:
            raise Skip("nothing is quantized")
        measured = evidence[MeasureFacts]
        if evidence[ExportFacts].quantized and all(x.random for x in dict(evidence.spec.data).values() if x):
            raise Skip("the model came quantized, and there are no real samples")
        clipping = [tensor for tensor in measured.clipping if tensor.share > self.max_share]
        causes = [tensor for tensor in clipping if tensor.upstream_share <= self.max_share]
        later = f"; {len(clipping) - len(causes)} more clip further on" if len(clipping) > len(causes) else ""
        for tensor in causes:
            (low, high), (least, most) = tensor.range, tensor.seen
            yield Finding(
                severity="warning",
                message=f"{tensor.tensor} clips {tensor.share:.0%} of its values",
                why=f"its range is {low:.3g} to {high:.3g}, and it reaches {least:.3g} to {most:.3g}{later}",
                hint=_hint(tensor, evidence),
                origin=tensor.origin,
            )
        if not measured.held_out:
            raise Skip("there are no held-out samples; add data.evaluation")


def _hint(tensor: Clipping, evidence: Evidence) -> str:
    if not all(map(math.isfinite, tensor.seen)):  # which no range holds
        return "its operand has been rounded to 0: give that a larger epsilon, or keep these layers in float"
    if evidence[ExportFacts].quantized:
        return "prepare the samples as for training, or quantize the model again on samples like them"
    return wider_ranges(evidence, "calibrate on samples like the real inputs")
