from collections.abc import Iterator

from qpipe import targets
from qpipe.checks._base import Check, Evidence, Finding
from qpipe.facts.operators import COMPARISONS, DATA_MOVEMENT, plain_name
from qpipe.facts.program import Instruction, Method, ProgramFacts
from qpipe.spec.quantizer_section import Override

_CODES = ("int8", "uint8", "int16")
_ORDER_ONLY = frozenset(
    {"amax", "amin", "argmax", "argmin", "max", "maximum", "min", "minimum", "max_pool2d_with_indices", "topk", "where"}
    | {"index_put", "upsample_nearest2d", "full_like", "to_dim_order"}
)


class KernelDtype(Check):
    """No kernel that expects real values is given raw quantized integers (codes).

    When ExecuTorch's Cortex-M backend removes the quantize and dequantize around an operator and then finds no CMSIS-NN
    kernel for it, the portable kernel stays and gets the raw integers. `relu` then clamps at the integer 0 instead of
    at the zero point, and `convolution` overflows 8 bits. Kernels that only move, compare or select values are still
    right, as is a clamp to integer bounds.

    The fixes `requantize-activation` and `integer-clamp` repair the known cases. Otherwise keep the operator in float.
    """

    name = "kernel-dtype"

    def run(self, evidence: Evidence) -> Iterator[Finding]:
        for method in evidence[ProgramFacts].methods:
            codes = _codes(method)
            for call in method.instructions:
                given = [tensor for tensor in call.reads if tensor.base in codes]
                if given and call.namespace in ("aten", "dim_order_ops") and not _is_right_on_codes(call, method):
                    origin = evidence.origin(call)
                    op = origin.op if origin else call.name
                    yield Finding(
                        message=f"{call.op} is applied to raw {given[0].dtype} codes",
                        why="the kernel knows neither their scale nor their zero point",
                        hint=evidence.fix_hint() or _in_float(op, evidence),
                        origin=origin,
                        method=method.name,
                    )


def _is_right_on_codes(call: Instruction, method: Method) -> bool:
    name = plain_name(call.name)
    if name == "clamp":
        return not any(isinstance(bound, float) for bound in call.options.values())
    if name == "to_dim_order":
        return call.reads[0].dtype == call.writes[0].dtype or _changes_sign(call, method) or _indexes(call, method)
    if name == "bitwise_xor":
        return _flips_the_top_bit(call)
    return name in DATA_MOVEMENT or name in _ORDER_ONLY or (name in COMPARISONS and len(call.reads) == 2)


def _flips_the_top_bit(call: Instruction) -> bool:
    return call.name == "bitwise_xor" and call.reads[0].dtype == "uint8" and call.options.get("other") == 128


def _changes_sign(cast: Instruction, method: Method) -> bool:
    """Tells whether a cast between int8 and uint8 shifts every code by 128, by a flip of the uint8 side's top bit."""
    source, result = cast.reads[0], cast.writes[0]
    flips = list(filter(_flips_the_top_bit, method.instructions))
    if (source.dtype, result.dtype) == ("uint8", "int8"):
        return any(flip.writes[0].base == source.base for flip in flips)
    return (source.dtype, result.dtype) == ("int8", "uint8") and any(x.reads[0].base == result.base for x in flips)


def _indexes(cast: Instruction, method: Method) -> bool:
    """Tells whether a cast only widens 8-bit codes, to look them up in a table that has an entry for each."""
    source, result = cast.reads[0], cast.writes[0]
    readers = [call for call in method.instructions if any(x.base == result.base for x in call.reads)]
    are_lookups = all(x.name == "index" and x.reads[0].shape == [256] and x.reads[0].dtype == "int8" for x in readers)
    return (source.dtype, result.dtype) == ("int8", "int32") and bool(readers) and are_lookups


def _in_float(op: str, evidence: Evidence) -> str:
    quantizer = None if evidence.is_audit else evidence.spec.quantization
    if quantizer and Override(op=op, scheme="float") in quantizer.overrides:
        return "keep the layers beside it in float too, or replace it in the model"
    return f"keep it in float, with quantizer: {{overrides: [{{op: {op}, scheme: float}}]}}"


def _codes(method: Method) -> set[int]:
    """Finds the tensors of codes: narrow integers that are connected, through other such, to a quantized operator."""

    def narrow(call: Instruction) -> set[int]:
        return {tensor.base for tensor in (*call.reads, *call.writes) if tensor.dtype in _CODES}

    codes = set[int]()
    for call in method.instructions:
        if (library := targets.kernel_library(call.op)) and library.takes_codes:
            codes |= narrow(call)
        if call.delegate is not None:  # its narrow result is a code, but its input may be the model's own integer
            codes |= {x.base for x in call.writes if x.dtype in _CODES}
    for call in (*method.instructions, *reversed(method.instructions), *method.instructions):
        if call.delegate is None and narrow(call) & codes:
            codes |= narrow(call)
    return codes
