"""Decides which tensors of a graph are stored. All others are computed inside the kernels that read them."""

import math
from collections.abc import Collection, Hashable

import numpy as np

from qpipe.worker.backends.standalone.kernels.elementwise import ELEMENTWISE
from qpipe.worker.backends.standalone.operators import CUSTOM
from qpipe.worker.backends.tosa.graph import Block, Operator, numpy_type

VIEWS = ("IDENTITY", "RESHAPE", "REVERSE", "SLICE", "TRANSPOSE")
NPU = "NPU"
"""This operator is a command stream, and the only one with several outputs."""
PIECEWISE = ("CONCAT", "PAD")
"""These write their result in pieces, each with a call of its own."""
REDUCTIONS = ("ARGMAX", *(f"REDUCE_{x}" for x in ("ALL", "ANY", "MAX", "MIN", "PRODUCT", "SUM")))

_WITH_FAST_KERNELS = ("AVG_POOL2D", "CONV2D", "DEPTHWISE_CONV2D", "MATMUL", "MAX_POOL2D")


def stored_tensors(block: Block) -> set[str]:
    """Fuses a tensor into its readers if they are all in one kernel, and each of its elements is computed once."""
    fixed = _fixed(block)
    stored = {*block.outputs, *(_end_of_epilogue(block, x, fixed) for x in block.computations if _is_anchor(x))}
    kernels: dict[str, Hashable] = {}
    for operator in reversed(block.computations):
        name = operator.output
        readers = {_kernel(block, reader, name, kernels) for reader in block.readers(name)}
        is_fused = None not in readers and (len(readers) == 1 or _only_widens(block, operator))
        if name not in stored and (is_fused or (name in fixed and _size(block, name) == 1)):
            kernels[name] = readers.pop() if len(readers) == 1 else name
        else:
            kernels[name] = name
            stored.add(name)
    return stored


def _kernel(block: Block, reader: Operator, name: str, kernels: dict[str, Hashable]) -> Hashable:
    """Identifies the loops in which a reader would compute its operand, or gives None if it cannot."""
    if reader.op in REDUCTIONS:
        return reader.output, "term"
    if reader.op in PIECEWISE:
        return reader.output, name
    is_repeated = _size(block, name) < _size(block, reader.output)
    is_table = reader.op == "TABLE" and name == reader.inputs[1]
    return kernels[reader.output] if reader.op in (*VIEWS, *ELEMENTWISE) and not (is_repeated or is_table) else None


def _is_anchor(operator: Operator) -> bool:
    return operator.op not in (*VIEWS, *PIECEWISE, "TILE", *ELEMENTWISE)


def _end_of_epilogue(block: Block, anchor: Operator, fixed: set[str]) -> str:
    """Follows the elementwise operators that need only an anchor's result, and picks the last narrowest tensor."""
    if anchor.op in (NPU, CUSTOM):
        return anchor.output
    chain = [anchor.output]
    while (name := chain[-1]) not in block.outputs and len(readers := block.readers(name)) == 1:
        (reader,) = readers
        is_alone = fixed.issuperset(set(reader.inputs) - {name})
        if not (
            reader.op in _fusable(block, anchor, name)
            and is_alone
            and _size(block, reader.output) == _size(block, name)
        ):
            break
        chain.append(reader.output)
    if not any(map(block.holds_codes, chain[1:2])) and has_narrow_sums(block, anchor):
        return anchor.output  # a fast kernel can still store the bare sums
    return min(reversed(chain), key=lambda name: _width(block, name))


def has_narrow_sums(block: Block, operator: Operator) -> bool:
    """Tells whether an operator is an integer convolution whose sums fit in 32 bits for every input."""
    if operator.op != "CONV2D" or not block.holds_codes(operator.inputs[0]):
        return False
    if not all(map(block.is_constant, operator.inputs[1:3])):
        return False
    weights, bias = (np.abs(block.array(name).astype(np.int64)) for name in operator.inputs[1:3])
    largest = 255 if _width(block, operator.inputs[0]) == 1 else 1 << 15
    return bool((weights.sum((1, 2, 3)) * largest + bias).max() < 1 << 31)


def _fusable(block: Block, anchor: Operator, name: str) -> Collection[str]:
    """The fast kernels of integer layers take only a requantization. Anything else then runs faster by itself."""
    if anchor.op not in _WITH_FAST_KERNELS or block.tensors[anchor.output].dtype == "fp32":
        return ELEMENTWISE
    return () if "POOL" in anchor.op else ("CLAMP",) if block.holds_codes(name) else ELEMENTWISE


def _only_widens(block: Block, operator: Operator) -> bool:
    """Doing this again for each reader is cheaper than storing the result."""
    return operator.op in ("CAST", "RESCALE") and _width(block, operator.output) > _width(block, operator.inputs[0])


def _fixed(block: Block) -> set[str]:
    """Finds the tensors that depend on no input."""
    fixed: set[str] = set()
    for operator in block.operators:
        if fixed.issuperset(operator.inputs) and operator.op != NPU:
            fixed.update(operator.outputs)
    return fixed


def _size(block: Block, name: str) -> int:
    return math.prod(block.tensors[name].shape)


def _width(block: Block, name: str) -> int:
    return numpy_type(block.tensors[name].dtype).itemsize
