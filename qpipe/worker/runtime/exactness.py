"""Which instructions give the same bits on the host and on a device."""

from qpipe import targets
from qpipe.facts.operators import DATA_MOVEMENT, plain_name
from qpipe.facts.program import Instruction, Method
from qpipe.worker.pte import support


def exact_instructions(method: Method) -> int:
    """How many do, from the first on. Reals may differ in their last bits, but none of those becomes a code again."""
    return next((step.index for step in method.instructions if not _is_exact(step, method)), len(method.instructions))


def is_exact(method: Method) -> bool:
    return exact_instructions(method) == len(method.instructions)


def input_scales(method: Method) -> dict[int, float]:
    """By tensor, for the inputs that the program quantizes with one scale."""
    found = {}
    for tensor in method.inputs:
        readers = [step for step in method.instructions if any(x.base == tensor.id for x in step.reads)]
        scales = {step.options.get("scale") for step in readers if step.quantizes}
        if len(scales) == 1 and (scale := scales.pop()):
            found[tensor.id] = scale
    return found


def _is_exact(step: Instruction, method: Method) -> bool:
    if step.delegate is not None:
        return targets.delegate_kind(step.op).has_streams
    if step.quantizes:
        return step.reads[0].base in input_scales(method)
    if (library := support.for_kernel(step.op)) and step.name in library.approximated:
        return False
    if step.dequantizes or not any(tensor.is_float for tensor in (*step.reads, *step.writes)):
        return True
    only_moves = plain_name(step.name) in DATA_MOVEMENT and all(tensor.is_float for tensor in step.writes)
    return only_moves or _is_affine(step)


def _is_affine(step: Instruction) -> bool:
    """One correctly rounded operation with a constant, such as gives an output its offset or its columns' scales."""
    has_constant = len(step.reads) == 1 or any(x.has_data and x.arena is None for x in step.reads)
    return step.name in ("add", "sub", "mul") and step.options.get("alpha", 1) == 1 and has_constant
