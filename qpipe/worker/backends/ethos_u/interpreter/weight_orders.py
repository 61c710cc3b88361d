"""Puts a flat sequence of weights back into a kernel, by retracing the order in which the NPU takes them.

Both generations cut the kernel into parts of up to 8x8, and the channels into blocks and then microblocks. They pad
each cut with zeros, and differ in how they nest the loops. A kernel here is `[height, width, input, output]`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qpipe.worker.backends.ethos_u.interpreter.errors import StreamError
from qpipe.worker.backends.ethos_u.interpreter.hardware import Hardware
from qpipe.worker.backends.ethos_u.interpreter.memory import Array

Position = tuple[int, int]
_PART = 8
_OUTPUTS_PER_TURN = 4
"""The U85's decoders take the output channels in turns."""


@dataclass(frozen=True)
class Traversal:
    """A traversal has all that the order depends on. A depthwise kernel has one input."""

    hardware: Hardware
    cores: int
    shape: tuple[int, int, int, int]
    stride: Position
    dilation: Position
    output_block: int
    output_microblock: int
    input_bits: int
    depthwise: bool
    kernel_first: bool
    sparse: bool = False

    @property
    def input_slices(self) -> list[range]:
        """Cuts the input's channels into as many as the NPU takes at a time."""
        if self.hardware.is_u85:
            return _cut(self.shape[2], _u85_blocks(self).input_block)
        return _cut(self.shape[2], _u55_input_block(self))

    def parts(self, axis: int) -> list[range]:
        return _cut(self.shape[axis], _PART // self.dilation[axis])


def _cut(size: int, step: int) -> list[range]:
    return [range(start, min(start + step, size)) for start in range(0, size, step)]


def _count(size: int, step: int) -> int:
    return math.ceil(size / step)


class _Kernel:
    """A kernel is filled with blocks from the front of the sequence, without their padding."""

    def __init__(self, sequence: Array, shape: tuple[int, ...]) -> None:
        self.rest, self.weights = sequence, np.zeros(shape, np.int16)

    def take(self, *shape: int) -> Array:
        block, self.rest = self.rest[: math.prod(shape)], self.rest[math.prod(shape) :]
        if block.size < math.prod(shape):
            raise StreamError("has fewer weights than its kernel needs")
        return block.reshape(shape)

    def put(self, block: Array, positions: list[Position], inputs: range, outputs: range) -> None:
        """`block` is `[position, input, output]`."""
        real = block[:, : len(inputs), : len(outputs)]
        for slot, (row, column) in enumerate(positions):
            self.weights[row, column, inputs.start : inputs.stop, outputs.start : outputs.stop] = real[slot]

    def finished(self) -> Array:
        if self.rest.size:
            raise StreamError(f"has {self.rest.size:,} more weights than its kernel takes")
        return self.weights


def u55_kernel(sequences: list[Array], order: Traversal) -> Array:
    """With two cores, one takes the even output channels and the other the odd ones."""
    weights, cores = np.zeros(order.shape, np.int16), order.cores
    for core, sequence in enumerate(sequences):
        share = weights[..., core::cores]
        share[...] = _u55_core(_Kernel(sequence, share.shape), order, len(range(core, order.output_block, cores)))
    return weights


def _u55_input_block(order: Traversal) -> int:
    return 16 if order.kernel_first or order.input_bits == 16 else 32


def _u55_core(kernel: _Kernel, order: Traversal, output_block: int) -> Array:
    _, _, input_depth, output_depth = kernel.weights.shape
    input_block = _u55_input_block(order)
    microblock = order.output_microblock
    parts = [[(y, x) for y in rows for x in columns] for rows in order.parts(0) for columns in order.parts(1)]
    for outputs in _cut(output_depth, max(output_block, 1)):
        groups = _count(len(outputs), microblock)
        for inputs in _cut(input_depth, input_block):
            for positions in parts:
                if order.depthwise:
                    slots = 4 * _count(len(positions), 4)
                    block = kernel.take(groups, slots, microblock).transpose(1, 0, 2)
                elif order.kernel_first:
                    together = 2 if order.input_bits == 16 else 4
                    slots = together * _count(len(positions), together)
                    block = kernel.take(_count(len(inputs), 8), groups, slots, microblock, 8).transpose(2, 0, 4, 1, 3)
                else:
                    slots = len(positions)
                    block = kernel.take(groups, slots, input_block // 8, microblock, 8).transpose(1, 2, 4, 0, 3)
                kernel.put(block.reshape(slots, -1, groups * microblock), positions, inputs, outputs)
    return kernel.finished()


@dataclass(frozen=True)
class _U85Blocks:
    input_block: int
    input_microblock: int
    input_run: int
    """This many input channels follow each other in the sequence."""
    positions_together: int
    gap: int = 0
    """This many slots are unused after each such group of positions."""


def _u85_blocks(order: Traversal) -> _U85Blocks:
    macs, is_wide, run = order.hardware.macs, order.input_bits == 16, 16 if order.sparse else 8
    if order.depthwise:
        gap = 6 if macs > 512 else 2 if is_wide or macs == 512 else 0
        return _U85Blocks(1, 1, 1, 10, gap)
    if order.kernel_first:
        return _U85Blocks(16, 8 if is_wide and not order.sparse else 16, run, 10 if is_wide or order.sparse else 5)
    if order.sparse:
        depth = 64 if is_wide else 128
    elif order.input_bits == 32 or (macs <= 256 and order.output_microblock == 16):
        depth = 32
    else:
        depth = 64
    return _U85Blocks(depth, depth, run, 1)


def split_fast_sequence(sequence: Array, order: Traversal) -> list[Array]:
    """FWD has one stream, in which the sequences of all decoders alternate."""
    blocks, decoders = _u85_blocks(order), order.hardware.weight_decoders
    turn = order.output_microblock * blocks.input_microblock * blocks.positions_together
    whole = sequence[: sequence.size - sequence.size % turn]  # the stream is padded to 32 bytes
    return list(whole.reshape(-1, decoders, turn // decoders).swapaxes(0, 1).reshape(decoders, -1))


def u85_kernel(sequences: list[Array], order: Traversal) -> Array:
    blocks, microblock = _u85_blocks(order), order.output_microblock
    kernel = _Kernel(_interleaved(sequences, _OUTPUTS_PER_TURN * blocks.input_run), order.shape)
    stride = order.stride if order.depthwise or order.kernel_first else (1, 1)
    parts = [list(_snake(rows, columns, stride)) for columns in order.parts(1) for rows in order.parts(0)]
    input_blocks = order.input_slices
    for outputs in _cut(order.shape[3], order.output_block):
        for inputs in input_blocks:
            for positions in parts:
                block = kernel.take(
                    _count(len(inputs), blocks.input_microblock),
                    groups := _count(len(outputs), microblock),
                    batches := _count(len(positions), blocks.positions_together),
                    blocks.positions_together + blocks.gap,
                    blocks.input_microblock // blocks.input_run,
                    microblock,
                    blocks.input_run,
                )[:, :, :, : blocks.positions_together].transpose(2, 3, 0, 4, 6, 1, 5)
                slots = batches * blocks.positions_together
                kernel.put(block.reshape(slots, -1, groups * microblock), positions, inputs, outputs)
        input_blocks.reverse()  # the next outputs begin with the inputs that are still loaded
    return kernel.finished()


def _interleaved(sequences: list[Array], turn: int) -> Array:
    if any(sequence.size != sequences[0].size or sequence.size % turn for sequence in sequences):
        raise StreamError(f"has streams of {[sequence.size for sequence in sequences]} weights, which do not fit")
    return np.hstack([sequence.reshape(-1, turn) for sequence in sequences]).reshape(-1)


def _snake(rows: range, columns: range, stride: Position) -> Iterator[Position]:
    """Visits one phase of the stride after another, and within it every second row backwards."""
    for phase_y, phase_x in np.ndindex(stride):
        across = columns[phase_x :: stride[1]]
        for y in rows[phase_y :: stride[0]]:
            yield from ((y, x) for x in across)
            across = across[::-1]
