"""Tells which instructions give the same bits on the host and on a device."""

from qpipe import targets
from qpipe.facts.operators import DATA_MOVEMENT, plain_name
from qpipe.facts.program import Instruction, Method
from qpipe.worker.pte import support


def exact_instructions(method: Method) -> int:
    """Counts the leading exact instructions. Their floats may differ in the last bits, but none is quantized again."""
    return next((x.index for x in method.instructions if not _is_exact(x, method)), len(method.instructions))


def is_exact(method: Method) -> bool:
    return exact_instructions(method) == len(method.instructions)


def input_scales(method: Method) -> dict[int, float]:
    """Maps each input that the program quantizes with one scale to that scale."""
    found = {}
    for tensor in method.inputs:
        readers = [x for x in method.instructions if any(read.base == tensor.id for read in x.reads)]
        scales = {instruction.options.get("scale") for instruction in readers if instruction.quantizes}
        if len(scales) == 1 and (scale := scales.pop()):
            found[tensor.id] = scale
    return found


def _is_exact(instruction: Instruction, method: Method) -> bool:
    if instruction.kernel:
        return instruction.kernel.is_exact
    if instruction.delegate is not None:
        return targets.delegate_kind(instruction.op).has_streams
    if instruction.quantizes:
        return instruction.reads[0].base in input_scales(method)
    if (library := support.for_kernel(instruction.op)) and instruction.name in library.approximated:
        return False
    if instruction.dequantizes or not any(tensor.is_float for tensor in (*instruction.reads, *instruction.writes)):
        return True
    only_moves = plain_name(instruction.name) in DATA_MOVEMENT and all(tensor.is_float for tensor in instruction.writes)
    return only_moves or _is_affine(instruction)


def _is_affine(instruction: Instruction) -> bool:
    """Recognizes one correctly rounded operation with a constant, as applies an output's offset or scales."""
    has_constant = len(instruction.reads) == 1 or any(x.has_data and x.arena is None for x in instruction.reads)
    return instruction.name in ("add", "sub", "mul") and instruction.options.get("alpha", 1) == 1 and has_constant
