"""Arm's TOSA reference model."""

import functools
from collections.abc import Sequence

import numpy as np
import tosa_reference_model

from qpipe.npu.memory import Array
from qpipe.worker.process.console import captured
from qpipe.worker.pte.blobs import tosa_io

io = functools.lru_cache(64)(tosa_io)


class Undefined(ValueError):
    """The specification gives no result for these inputs, as for an index out of range or a sum that overflows."""


def run(graph: bytes, inputs: Sequence[Array]) -> list[Array]:
    """Inputs and outputs are flat bytes, as a delegate sees them."""
    arrays = [memory.view(dtype).reshape(shape) for memory, (dtype, shape) in zip(inputs, io(graph)[0], strict=True)]
    with captured() as output:  # it warns about its version on every call
        results, status = tosa_reference_model.run(graph, arrays)
    if status != tosa_reference_model.GraphStatus.TOSA_VALID:
        cause = [line.strip() for line in output.getvalue().splitlines() if line.strip() and "version" not in line]
        kind = Undefined if status == tosa_reference_model.GraphStatus.TOSA_UNPREDICTABLE else ValueError
        raise kind(f"the TOSA reference model answers {status.name}: {' '.join(cause[:2])}")
    return [np.frombuffer(result.tobytes(), np.uint8) for result in results]
