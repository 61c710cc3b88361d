"""A delegate that runs a TOSA graph on Arm's reference model."""

import functools
import math
from typing import Any

import numpy as np
import torch
import tosa_reference_model
from torch import Tensor

from qpipe.worker.console import captured
from qpipe.worker.pte.blobs import tosa_io

_io = functools.cache(tosa_io)


def _memory(tensor: Tensor) -> Any:
    """A delegate sees raw memory, whatever order the program declares."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()


def call(graph: bytes, values: list[Tensor]) -> None:
    inputs, outputs = _io(graph)
    if len(values) != len(inputs) + len(outputs):
        raise ValueError(f"a delegate gets {len(values)} tensors, and its graph has {len(inputs) + len(outputs)}")
    memories = list(map(_memory, values))
    for index, (memory, (dtype, shape)) in enumerate(zip(memories, inputs + outputs, strict=True)):
        if memory.size != math.prod(shape) * np.dtype(dtype).itemsize:
            raise ValueError(
                f"argument {index} of a delegate has {memory.size} bytes, and its graph has {dtype}{shape}"
            )
    arrays = [memory.view(dtype).reshape(shape) for memory, (dtype, shape) in zip(memories, inputs, strict=False)]
    with captured() as output:  # it warns about its version on every call
        results, status = tosa_reference_model.run(graph, arrays)
    if status != tosa_reference_model.GraphStatus.TOSA_VALID:
        cause = [line.strip() for line in output.getvalue().splitlines() if line.strip() and "version" not in line]
        raise ValueError(f"the TOSA reference model answers {status.name}: {' '.join(cause[:2])}")
    for memory, result in zip(memories[len(inputs) :], results, strict=True):
        memory[:] = np.frombuffer(result.tobytes(), np.uint8)
