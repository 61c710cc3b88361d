"""Runs delegates as a device with an overlay does, whose NPU has its scratch at the start of the arena."""

import ctypes
import itertools

import numpy as np
import torch
from torch import Tensor

from qpipe.facts.program import Method
from qpipe.worker.runtime import raw
from qpipe.worker.runtime.bridge import Handler


def overlaid(handler: Handler, method: Method) -> Handler:
    """Makes the same copies as the backend, in its order, with noise over all of the scratch between them."""
    instructions = itertools.cycle([x for x in method.instructions if x.delegate is not None])
    noise = np.random.default_rng(0).integers(0, 256, max(x.scratch_bytes for x in method.delegates), np.uint8)

    def call(blob: bytes, values: list[Tensor]) -> None:
        instruction = next(instructions)
        delegate, count = method.delegates[instruction.delegate or 0], len(instruction.reads)
        start = values[-1].data_ptr() - instruction.writes[-1].offset  # a delegate never writes to the second arena
        arena = np.ctypeslib.as_array((ctypes.c_uint8 * method.arenas[1]).from_address(start))
        memory = np.concatenate([arena, noise[len(arena) :]])
        slots = [*(delegate.inputs or ()), *(delegate.outputs or ())]
        places = [memory[(slot.offset or 0) :][: value.nbytes] for slot, value in zip(slots, values, strict=True)]
        own = [torch.empty_like(value) for value in values]
        for tensor, value, place in zip(instruction.reads, values, places, strict=False):
            place[:] = raw.memory(value) if tensor.arena != 1 else memory[tensor.offset :][: tensor.bytes]
        for copy, place in zip(own[:count], places, strict=False):
            raw.memory(copy)[:] = place
        handler(blob, own)
        memory[: delegate.scratch_bytes] = noise[: delegate.scratch_bytes]
        for copy, place in zip(own[count:], places[count:], strict=True):
            place[:] = raw.memory(copy)
        for tensor, place in zip(instruction.writes, places[count:], strict=True):
            memory[tensor.offset :][: tensor.bytes] = place
        arena[:] = memory[: len(arena)]

    return call
