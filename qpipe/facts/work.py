"""The work of the kernels that run on the CPU."""

from qpipe.facts.operators import DATA_MOVEMENT, plain_name
from qpipe.facts.program import Instruction, ProgramFacts

MACS_PER_COPIED_BYTE = 4
"""What `goal: cycles` takes a copy to cost. It is a weight, and no measurement: kernels copy about a byte at a time."""


def macs(program: ProgramFacts) -> int:
    """The multiplications of convolutions and matrix products."""
    return sum(map(_macs, program.instructions()))


def copied_bytes(program: ProgramFacts) -> int:
    """What is written by kernels that compute nothing."""
    return sum(map(copied_by, program.instructions()))


def cost(program: ProgramFacts) -> int:
    return macs(program) + MACS_PER_COPIED_BYTE * copied_bytes(program)


def copied_by(step: Instruction) -> int:
    moves = step.namespace and not step.is_primitive and plain_name(step.name) in (*DATA_MOVEMENT, "to_dim_order")
    return sum(tensor.bytes for tensor in step.writes) if moves else 0


def _macs(step: Instruction) -> int:
    name, given = step.name, step.tensors
    if "out" not in given or not (results := given["out"].elements):
        return 0
    if "conv" in name and "weight" in given:
        # Each weight is used once at each position: of the input if it is transposed, and else of the result.
        slid = given["input"] if "transpose" in name or step.options.get("transposed") else given["out"]
        return given["weight"].elements * slid.elements // slid.shape[-1 if name.endswith("_nhwc") else 1]
    if name in ("quantized_linear", "quantized_batch_matmul", "mm", "bmm"):
        return results * step.reads[0].shape[-1]
    return results * given["mat1"].shape[-1] if name == "addmm" else 0
