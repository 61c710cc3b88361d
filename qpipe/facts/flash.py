"""Estimates the flash that a program takes on a microcontroller, from sizes measured as docs/benchmarks.md says."""

import statistics

from qpipe import targets
from qpipe.facts.program import ProgramFacts
from qpipe.spec.target_section import TargetSpec
from qpipe.targets.base import CodeSize
from qpipe.targets.cores import INSTRUCTION_SETS

_RUNTIME = (22596, 22081, 21641)
"""This includes the C interface, and what both need of the C library."""
_PRIMITIVES = (16432, 10608, 8804)
"""A program that calls one primitive links them all."""
_UNSHARED = 0.85
"""Kernels have code in common, so all but the largest add only this share of their size."""


def estimate(program: ProgramFacts, target: TargetSpec) -> int | None:
    """Adds the runtime, backends and kernels to the size of the .pte. Returns None if there is no microcontroller."""
    if program.firmware:
        return program.bytes  # as linked
    if target.core is None or target.instruction_set is None:
        return None
    column = INSTRUCTION_SETS.index(target.instruction_set)
    backends = {delegate.backend for delegate in program.delegates}
    parts = [_RUNTIME, *(targets.delegate_kind(backend).flash_bytes for backend in backends)]
    if any(call.is_primitive for call in program.instructions()):
        parts.append(_PRIMITIVES)
    kernels = sorted(_kernel_bytes(op, column) for op in program.operators)
    kernel_bytes = sum(kernels[-1:]) + round(_UNSHARED * sum(kernels[:-1]))
    return program.bytes + sum(_bytes(part, column) for part in parts) + kernel_bytes


def _kernel_bytes(op: str, column: int) -> int:
    library = targets.kernel_library(op)
    if not (library and library.flash_bytes):
        return 0  # the firmware brings its own kernel, of unknown size
    sizes = {name: _bytes(size, column) for name, size in library.flash_bytes.items()}
    return sizes.get(op.partition("::")[2], statistics.median_low(sizes.values()))


def _bytes(size: CodeSize, column: int) -> int:
    return size if isinstance(size, int) else size[column]
