"""Does the program take and give what firmware expects?"""

from collections.abc import Iterator

from qpipe.checks._base import Check, Evidence, Finding
from qpipe.facts.model import ExportFacts
from qpipe.facts.program import ProgramFacts


class IoContract(Check):
    """Inputs and outputs have the types that the spec asked for, the model's shapes, and contiguous memory.

    Firmware copies raw bytes in and out. A float where it expects int8, or channels-last where it expects NCHW, goes
    unnoticed. Inputs and outputs that are integers in the model keep their own types.

    An input or output stays in float when the operator beside it does; quantize that operator, or use `io: float`.
    """

    name = "io-contract"

    def run(self, evidence: Evidence) -> Iterator[Finding]:
        quantizer, model, program = evidence.spec.quantization, evidence[ExportFacts], evidence[ProgramFacts].main
        real = quantizer.io if quantizer and quantizer.io != "float" else "float32"
        why = "firmware that follows the spec would misread its bytes"
        for side, ports, tensors in (
            ("input", model.inputs, program.inputs),
            ("output", model.outputs, program.outputs),
        ):
            if len(ports) != len(tensors):
                message = f"the program has {len(tensors)} {side}s, and the model {len(ports)}"
                yield Finding(
                    message=message, why=why, hint="take and return tensors only, and do not write to an input"
                )
                continue
            for port, tensor in zip(ports, tensors, strict=True):
                wanted = real if "float" in port.dtype else port.dtype
                if tensor.dtype != wanted:
                    beside = "quantize the operator beside it, or set quantizer: {io: float}"
                    hint = beside if "float" in port.dtype else f"use {tensor.dtype} for it in the model too"
                    yield Finding(message=f'{side} "{port.name}" is {tensor.dtype}, not {wanted}', why=why, hint=hint)
                if (tensor.shape or [1]) != (port.shape or [1]) or not tensor.is_contiguous:
                    actual = f"{tensor} in dim order {tensor.dim_order}"
                    message = f'{side} "{port.name}" is {actual}, not a contiguous {port.shape}'
                    yield Finding(message=message, why=why, hint="return .contiguous() tensors from the model")
