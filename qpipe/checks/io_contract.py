from collections.abc import Iterator

from qpipe.checks._base import Check, Evidence, Finding
from qpipe.facts import Port, interface, own
from qpipe.facts.model import ExportFacts, LowerFacts
from qpipe.facts.program import ProgramFacts, Tensor

_WHY = "firmware that follows the spec would misread its bytes"


class IoContract(Check):
    """Inputs and outputs have the types and the shapes that the spec asks for, and are contiguous in memory.

    Firmware copies raw bytes in and out, so it does not notice a float where it expects int8, or channels-last where it
    expects NCHW. Inputs and outputs that are integers in the model keep their own types. An output that `feeds` an
    input has to have that input's scale and zero point.

    An input or output stays in float when the operator next to it does. Quantize that operator, or use `io: float`.
    """

    name = "io-contract"

    def run(self, evidence: Evidence) -> Iterator[Finding]:
        spec, program, model = evidence.spec, evidence[ProgramFacts], evidence[ExportFacts]
        wanted = interface.wanted(model, spec.ports, spec.io)
        real = {port.label for port in (*model.inputs, *model.outputs) if "float" in port.dtype}
        for name in model.methods:
            if not (methods := program.only(name).methods):
                yield Finding(message=f"the program has no method {name}", why=_WHY, hint="build it without own fixes")
                continue
            for side, ports, tensors in (
                ("input", wanted.inputs, methods[0].inputs),
                ("output", wanted.outputs, methods[0].outputs),
            ):
                for message, hint in _faults(side, own(ports, name), tensors, real):
                    yield Finding(message=message, why=_WHY, hint=hint, method=name)
        yield from _fed_otherwise(evidence[LowerFacts]) if model.feeds else ()


def _faults(side: str, ports: list[Port], tensors: list[Tensor], real: set[str]) -> Iterator[tuple[str, str]]:
    if len(ports) != len(tensors):
        message = f"the program has {len(tensors)} {side}s, and the model {len(ports)}"
        yield message, "take and return tensors only, and do not write to an input"
        return
    for port, tensor in zip(ports, tensors, strict=True):
        if tensor.dtype != port.dtype:
            beside = "quantize the operator beside it, or set quantizer: {io: float}"
            hint = beside if port.label in real else f"use {tensor.dtype} for it in the model too"
            yield f'{side} "{port.name}" is {tensor.dtype}, not {port.dtype}', hint
        if side == "input" and port.varies and not tensor.varies:
            yield (
                f'input "{port.name}" has a fixed size in the program',
                "look for a fix that fixes a size, and mend it",
            )
        if (tensor.shape or [1]) != (port.shape or [1]) or not tensor.is_contiguous:
            message = f'{side} "{port.name}" is {tensor} in dim order {tensor.dim_order}, not a contiguous {port.shape}'
            yield message, "return .contiguous() tensors from the model"


def _fed_otherwise(lowered: LowerFacts) -> Iterator[Finding]:
    for output, fed in ((lowered.outputs[at], lowered.inputs[to]) for at, to in lowered.feeds.items()):
        if (output.dtype, output.scale, output.zero_point) != (fed.dtype, fed.scale, fed.zero_point):
            yield Finding(
                message=f'output "{output.name}" has another encoding than "{fed.label}", which it feeds',
                why="firmware that copies one to the other changes its values",
                hint="quantize the operators beside both, or give them dtype: float",
                method=output.method,
            )
