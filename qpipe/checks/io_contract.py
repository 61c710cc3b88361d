"""Does the program take and give what firmware expects?"""

from collections.abc import Iterator

from qpipe.checks._base import Check, Evidence, Finding
from qpipe.facts import interface
from qpipe.facts.model import ExportFacts
from qpipe.facts.program import ProgramFacts


class IoContract(Check):
    """Inputs and outputs have the types and the shapes that the spec asked for, and contiguous memory.

    Firmware copies raw bytes in and out. A float where it expects int8, or channels-last where it expects NCHW, goes
    unnoticed. Inputs and outputs that are integers in the model keep their own types.

    An input or output stays in float when the operator beside it does; quantize that operator, or use `io: float`.
    """

    name = "io-contract"

    def run(self, evidence: Evidence) -> Iterator[Finding]:
        spec, program = evidence.spec, evidence[ProgramFacts].main
        model = evidence[ExportFacts]
        wanted = interface.wanted(model, spec.interface, spec.io)
        real = {port.name for port in (*model.inputs, *model.outputs) if "float" in port.dtype}
        why = "firmware that follows the spec would misread its bytes"
        for side, ports, tensors in (
            ("input", wanted.inputs, program.inputs),
            ("output", wanted.outputs, program.outputs),
        ):
            if len(ports) != len(tensors):
                message = f"the program has {len(tensors)} {side}s, and the model {len(ports)}"
                yield Finding(
                    message=message, why=why, hint="take and return tensors only, and do not write to an input"
                )
                continue
            for port, tensor in zip(ports, tensors, strict=True):
                if tensor.dtype != port.dtype:
                    beside = "quantize the operator beside it, or set quantizer: {io: float}"
                    hint = beside if port.name in real else f"use {tensor.dtype} for it in the model too"
                    yield Finding(
                        message=f'{side} "{port.name}" is {tensor.dtype}, not {port.dtype}', why=why, hint=hint
                    )
                if (tensor.shape or [1]) != (port.shape or [1]) or not tensor.is_contiguous:
                    actual = f"{tensor} in dim order {tensor.dim_order}"
                    message = f'{side} "{port.name}" is {actual}, not a contiguous {port.shape}'
                    yield Finding(message=message, why=why, hint="return .contiguous() tensors from the model")
