from collections.abc import Iterator

from qpipe.checks._base import Check, Evidence, Finding, Skip
from qpipe.facts.model import QuantizeFacts


class FloatIsland(Check):
    """No operator that only moves data stays in float between quantized tensors, or at quantized inputs and outputs.

    The quantizers know `slice` but not `narrow`, and `cat` but not `hstack`. An operator that they do not know stays in
    float. Although it computes nothing, that costs two conversions on the CPU and can split the NPU's work in two.

    The fix `canonical-op` rewrites such operators. Otherwise, write the operation with `view`, `permute`, slices and
    `cat`.
    """

    name = "float-island"

    def run(self, evidence: Evidence) -> Iterator[Finding]:
        if not evidence.spec.quantization:
            raise Skip("nothing is quantized")
        for island in evidence[QuantizeFacts].islands:
            yield Finding(
                severity="warning",
                message=f"{island.op} only moves data, yet stays in float between quantized tensors",
                why="the device converts the tensor to float and back for it, on the CPU",
                hint=evidence.fix_hint("canonical-op") or "write it with view, permute, slices and cat",
                origin=island.origin,
            )
