"""Run delegates as a device with an overlay does, whose NPU has its scratch at the start of the arena."""

import ctypes
import itertools

import numpy as np
import torch
from torch import Tensor

from qpipe.facts.program import Method
from qpipe.worker.runtime import raw
from qpipe.worker.runtime.bridge import Handler


def overlaid(handler: Handler, method: Method) -> Handler:
    """The same copies as the backend makes, in its order, with noise over all of the scratch between them."""
    steps = itertools.cycle([step for step in method.instructions if step.delegate is not None])
    noise = np.random.default_rng(0).integers(0, 256, max(x.scratch_bytes for x in method.delegates), np.uint8)

    def call(blob: bytes, values: list[Tensor]) -> None:
        step = next(steps)
        delegate, count = method.delegates[step.delegate or 0], len(step.reads)
        start = values[-1].data_ptr() - step.writes[-1].offset  # a delegate never writes to the second arena
        arena = np.ctypeslib.as_array((ctypes.c_uint8 * method.arenas[1]).from_address(start))
        memory = np.concatenate([arena, noise[len(arena) :]])
        slots = [*(delegate.inputs or ()), *(delegate.outputs or ())]
        places = [memory[(slot.offset or 0) :][: value.nbytes] for slot, value in zip(slots, values, strict=True)]
        own = [torch.empty_like(value) for value in values]
        for tensor, value, place in zip(step.reads, values, places, strict=False):
            place[:] = raw.memory(value) if tensor.arena != 1 else memory[tensor.offset :][: tensor.bytes]
        for copy, place in zip(own[:count], places, strict=False):
            raw.memory(copy)[:] = place
        handler(blob, own)
        memory[: delegate.scratch_bytes] = noise[: delegate.scratch_bytes]
        for copy, place in zip(own[count:], places[count:], strict=True):
            place[:] = raw.memory(copy)
        for tensor, place in zip(step.writes, places[count:], strict=True):
            memory[tensor.offset :][: tensor.bytes] = place
        arena[:] = memory[: len(arena)]

    return call
