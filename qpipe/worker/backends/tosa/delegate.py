"""Reads a TOSA delegate, and runs its graph on Arm's reference model."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from qpipe.facts.program import Slot, element_bytes
from qpipe.worker.backends.tosa import reference_model
from qpipe.worker.backends.tosa.graph import Array
from qpipe.worker.pte.support import DelegateSupport, Payload, Runner, Signature


class ReferenceModel(DelegateSupport):
    def engine(self, native: bool) -> str:
        return "the TOSA reference model for TOSA delegates"

    def read(self, blob: bytes) -> Signature:
        inputs, outputs = (
            [Slot(shape=shape, element_bytes=element_bytes(dtype), is_float="float" in dtype) for dtype, shape in side]
            for side in reference_model.io(blob)
        )
        return Signature(inputs, outputs)

    def runner(self, payload: Payload) -> Runner:
        return functools.partial(call, payload.blob)


def memory(tensor: Tensor) -> Array:
    """A delegate sees raw memory, whatever order the program declares."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()


def call(graph: bytes, values: list[Tensor]) -> None:
    inputs, outputs = reference_model.io(graph)
    if len(values) != len(inputs) + len(outputs):
        raise ValueError(f"a delegate gets {len(values)} tensors, and its graph has {len(inputs) + len(outputs)}")
    memories = list(map(memory, values))
    for index, (given, (dtype, shape)) in enumerate(zip(memories, inputs + outputs, strict=True)):
        if given.size != math.prod(shape) * np.dtype(dtype).itemsize:
            raise ValueError(f"argument {index} of a delegate has {given.size} bytes, and its graph has {dtype}{shape}")
    results = reference_model.run(graph, memories[: len(inputs)])
    for output, result in zip(memories[len(inputs) :], results, strict=True):
        output[:] = result
