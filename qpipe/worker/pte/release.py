"""Refuses a program that the spec's release of ExecuTorch cannot run.

This is no check, so no `severity` turns it off, and a search never sees the figures of such a program.
"""

from qpipe import targets
from qpipe.errors import StageError, listing
from qpipe.facts import Origin, requirements
from qpipe.facts.model import LowerFacts
from qpipe.facts.program import Instruction, ProgramFacts
from qpipe.targets import Capabilities, releases


def require(program: ProgramFacts, lowered: LowerFacts, target: Capabilities) -> None:
    if not target.release:
        return
    lacking = [
        (since, feature, call)
        for method in program.methods
        for call in method.instructions
        for since, feature in requirements.needs_of(call, method)
        if since > target.release
    ]
    key, release = ("target", "runtime"), releases.text(target.release)
    if lacking:
        since, feature, call = max(lacking, key=lambda need: need[0])
        origin = next(iter(lowered.origins([call])), None)
        message = f"ExecuTorch {release} lacks {feature}, which came with {releases.text(since)}"
        message += f", and {_layer(origin)} needs it" if origin else ""
        if others := dict.fromkeys(f"{x} ({releases.text(came)})" for came, x, _ in lacking if x != feature):
            message += f"; it also lacks {listing(others, 4)}"
        hint = ", or ".join(
            [*_remedies(feature, call, target), f"move to `runtime: executorch-{releases.text(since)}`"]
        )
        raise StageError(message, hint=hint, key=key, call=origin.node if origin else None)
    if (changed := requirements.too_new(program)) and changed[0] <= target.release:
        hint = "leave the calls of Cortex-M kernels as qpipe makes them"
        raise StageError(f"in ExecuTorch {release}, {changed[1]}, which the program does not give", hint=hint, key=key)


def _layer(origin: Origin) -> str:
    return f'{origin.op} in module "{origin.module}"' if origin.module else f"the model's {origin.op}"


def _remedies(feature: str, call: Instruction, target: Capabilities) -> list[str]:
    takes_codes = bool((library := targets.kernel_library(call.op)) and library.takes_codes)
    if feature == requirements.UNSIGNED_INPUT:
        own = "give the input the type int8"
    elif call.name.endswith("_nhwc"):
        own = 'leave the fixes "older-kernels" and "older-signatures" on'
    elif takes_codes:
        own = "keep that layer in float with a quantizer override"
    else:
        own = "replace that operator in the model"
    # What only a new portable kernel can do is beyond the standalone generator too.
    is_within_reach = "microcontroller" in target.features and (takes_codes or not call.namespace)
    return [own, *(["use `runtime: standalone`, which needs no ExecuTorch"] if is_within_reach else [])]
