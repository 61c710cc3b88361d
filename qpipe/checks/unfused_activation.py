from collections.abc import Iterator

from qpipe import targets
from qpipe.checks._base import Check, Evidence, Finding, Skip
from qpipe.facts.model import LowerFacts, QuantizeFacts
from qpipe.facts.program import Instruction, ProgramFacts


class UnfusedActivation(Check):
    """An activation that is fused into the operator before it, such as a ReLU, still clamps.

    A quantized convolution has no separate ReLU: its output range starts at zero, and saturation does the clamping.
    When that range is shared with a signed tensor, through `cat`, `pad` or a skip connection, it no longer starts at
    zero. The TOSA backends then delete the ReLU all the same, and Cortex-M leaves a float kernel on quantized integers.
    The check looks at the finished program, because an activation that ends up in float or in XNNPACK is unharmed.

    The fix `requantize-activation` quantizes the input of such an activation, so that it is not fused.
    """

    name = "unfused-activation"

    def run(self, evidence: Evidence) -> Iterator[Finding]:
        if not evidence.spec.quantization:
            raise Skip("nothing is quantized")
        suspects, lowered = evidence[QuantizeFacts].unfused, evidence[LowerFacts]
        instructions = evidence[ProgramFacts].instructions() if suspects else []
        unharmed = lowered.origins(call for call in instructions if _keeps_its_clamp(call) and not call.converts)
        for suspect in suspects:
            if suspect.origin not in unharmed:
                producer = suspect.producer.op if suspect.producer else "the operator before it"
                (low, high), (least, most) = suspect.clamp, suspect.output_range
                yield Finding(
                    message=f"{suspect.op} is folded into {producer}, whose output range does not do its clamping",
                    why=f"it should give {low:g} to {high:g}, and on the device it gives {least:.3g} to {most:.3g}",
                    hint=evidence.fix_hint("requantize-activation") or "give the activation an output range of its own",
                    origin=suspect.origin,
                )


def _keeps_its_clamp(call: Instruction) -> bool:
    if call.delegate is not None:
        return targets.delegate_kind(call.op).keeps_clamps
    return bool(call.reads) and call.reads[0].is_float
