"""Counts the work of the kernels that run on the CPU."""

from qpipe.facts.dataflow import Product
from qpipe.facts.operators import DATA_MOVEMENT, plain_name
from qpipe.facts.program import Instruction, ProgramFacts

MACS_PER_COPIED_BYTE = 4
"""`goal: cycles` takes a copy to cost this. It is a weight and no measurement: kernels copy about a byte at a time."""


def macs(program: ProgramFacts) -> int:
    """Counts the multiplications of convolutions and matrix products."""
    generated = sum(call.kernel.macs for call in program.instructions() if call.kernel)
    return generated + sum(product.macs for product in map(_product, program.instructions()) if product)


def copied_bytes(program: ProgramFacts) -> int:
    """Counts the bytes written by kernels that compute nothing."""
    return sum(map(copied_by, program.instructions()))


def cost(program: ProgramFacts) -> int:
    return macs(program) + MACS_PER_COPIED_BYTE * copied_bytes(program)


def copied_by(instruction: Instruction) -> int:
    is_kernel = (instruction.namespace or instruction.kernel) and not instruction.is_primitive
    moves = is_kernel and plain_name(instruction.name) in (*DATA_MOVEMENT, "to_dim_order")
    is_a_piece = instruction.kernel and not instruction.kernel.tensor
    return sum(tensor.bytes for tensor in instruction.writes) if moves and not is_a_piece else 0


def _product(call: Instruction) -> Product | None:
    name, shapes = call.name, {key: tensor.shape for key, tensor in call.tensors.items()}
    if "conv" in name and "weight" in shapes and "out" in shapes:
        is_transposed = "transpose" in name or call.options.get("transposed")
        tensors, axis = (shapes["input"], shapes["weight"], shapes["out"]), -1 if name.endswith("_nhwc") else 1
        return Product("transposed" if is_transposed else "convolution", *tensors, axis)
    if name in ("quantized_linear", "quantized_batch_matmul", "mm", "bmm", "addmm") and "out" in shapes:
        return Product("matrix", shapes.get("mat1", call.reads[0].shape), (), shapes["out"])
    return None
