"""Writes a TOSA operator in other ways, each with exactly the same result.

Most of Vela's faults come from moving work across an edge: a slice into its reader, a concatenation into its producer,
a table into the operator before it. So most rewrites put a copy on one edge, and Vela moves the work into that copy.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from qpipe.worker.backends.tosa.builder import PROPAGATE, TosaBuilder
from qpipe.worker.backends.tosa.graph import SHAPE, Block, Graph, Operator

Copy = Callable[[TosaBuilder, str], str]
Replacement = Callable[[TosaBuilder, Operator], str]

_CONVOLUTIONS = ("CONV2D", "DEPTHWISE_CONV2D")


@dataclass(frozen=True)
class Rewrite:
    at: str
    """This names the operator by its result, whose name every rewrite keeps."""
    replacement: Replacement
    description: str


def rewritten(graph: Graph, rewrites: Iterable[Rewrite]) -> Graph:
    block = graph.main
    for rewrite in rewrites:
        if operator := block.producers.get(rewrite.at):
            build = TosaBuilder(block, rewrite.at)
            block = build.replacing(operator, rewrite.replacement(build, operator))
    return graph.with_main(block)


def open_clamp(build: TosaBuilder, name: str) -> str:
    """Adds a clamp to the whole range. It is free wherever Vela makes it the previous operator's activation."""
    limits = np.iinfo(build.dtype(name))
    return build.clamp(name, limits.min, limits.max)


def copy(build: TosaBuilder, name: str) -> str:
    """Adds a 1x1 pool, which Vela joins to nothing before it."""
    *outer, width, depth = 1, 1, *build.shape(name)
    return _pooled(build, name, (1, math.prod(outer), width, depth))


def isolating_copy(build: TosaBuilder, name: str) -> str:
    """Adds a copy in a shape that its neighbours do not have, so that no slice is moved into it either."""
    *outer, width, depth = 1, 1, *build.shape(name)
    rows = math.prod(outer)
    return _pooled(build, name, (1, rows * width, 1, depth) if width > 1 else (1, rows, depth, 1))


def _pooled(build: TosaBuilder, name: str, shape: tuple[int, ...]) -> str:
    window = {"kernel": [1, 1], "stride": [1, 1], "pad": [0, 0, 0, 0]}
    source = name if build.shape(name) == shape else build.reshape(name, shape)
    pooled = build("MAX_POOL2D", [source], shape, build.dtype(name), **window, nan_mode=PROPAGATE)
    return pooled if source == name else build.reshape(pooled, build.shape(name))


COPIES: dict[Copy, str] = {open_clamp: "an open clamp", copy: "a copy", isolating_copy: "a reshaped copy"}


def on_operands(operator: Operator, positions: Iterable[int], kind: Copy) -> Rewrite:
    chosen = set(positions)

    def replacement(build: TosaBuilder, current: Operator) -> str:
        return build.again(current, [kind(build, x) if at in chosen else x for at, x in enumerate(current.inputs)])

    return Rewrite(operator.output, replacement, f"{COPIES[kind]} before {operator.op}")


def copyable_operands(block: Block, operator: Operator) -> list[int]:
    return [
        position
        for position, name in enumerate(operator.inputs)
        if block.tensors[name].dtype in ("int8", "int16") and not block.is_constant(name) and len(operator.outputs) == 1
    ]


def padded_beforehand(build: TosaBuilder, convolution: Operator) -> str:
    source, *parameters = convolution.inputs
    padding = [0, 0, *convolution.attributes["pad"], 0, 0]
    shape = np.add(build.shape(source), np.reshape(padding, (-1, 2)).sum(1)).tolist()
    operands = [open_clamp(build, source), build.constant(padding, SHAPE), convolution.inputs[3]]
    padded = build("PAD", operands, shape, build.dtype(source))
    return build.again(convolution, [isolating_copy(build, padded), *parameters], pad=[0, 0, 0, 0])


def in_channel_groups(size: int) -> Replacement:
    """Replaces a convolution and the rescale that ends it with a pair for each group of output channels."""

    def replacement(build: TosaBuilder, rescale: Operator) -> str:
        convolution = build.block.producers[rescale.inputs[0]]
        *outer, channels = build.shape(rescale.output)

        def share(name: str, group: slice) -> str:
            shape = build.shape(name)
            if shape[0] != channels or not build.block.is_constant(name):
                return name
            return build.constant(np.reshape(build.block.values(name), shape)[group], build.dtype(name))

        results = []
        for start in range(0, channels, size):
            group, shape = slice(start, start + size), (*outer, min(size, channels - start))
            sums = build.again(
                convolution, [convolution.inputs[0], *(share(x, group) for x in convolution.inputs[1:])], shape
            )
            result = build.again(rescale, [sums, *(share(x, group) for x in rescale.inputs[1:])], shape)
            results.append(open_clamp(build, result))
        return build.concat(results, len(outer))

    return replacement


def cropped_afterwards(build: TosaBuilder, rescale: Operator) -> str:
    """Replaces a transposed convolution and the rescale that ends it with the whole result and a slice of that."""
    convolution = build.block.producers[rescale.inputs[0]]
    padding, shape = convolution.attributes["out_pad"], build.shape(rescale.output)
    top, bottom, left, right = (max(-size, 0) for size in padding)
    whole = shape[0], top + shape[1] + bottom, left + shape[2] + right, shape[3]
    sums = build.again(convolution, convolution.inputs, whole, out_pad=[max(size, 0) for size in padding])
    part = build.slice(build.again(rescale, [sums, *rescale.inputs[1:]], whole), [0, top, left, 0], shape)
    return open_clamp(build, part)


def around(block: Block, operators: list[Operator]) -> Iterator[Rewrite]:
    """Yields every rewrite of these operators, the cheaper ones first."""
    for kind in COPIES:
        for operator in operators:
            positions = copyable_operands(block, operator)
            yield from (on_operands(operator, [position], kind) for position in positions)
            if len(positions) > 1:
                yield on_operands(operator, positions, kind)
    for operator in operators:
        yield from of_convolution(block, operator)


def of_convolution(block: Block, end: Operator) -> Iterator[Rewrite]:
    """Yields the rewrites of the layer that ends with this operator, if it is a convolution."""
    convolution = block.producers.get(end.inputs[0]) if end.op == "RESCALE" else None
    if convolution and convolution.op in _CONVOLUTIONS and any(convolution.attributes["pad"]):
        yield Rewrite(convolution.output, padded_beforehand, f"a PAD before {convolution.op}")
    if convolution and convolution.op == "TRANSPOSE_CONV2D" and min(convolution.attributes["out_pad"]) < 0:
        yield Rewrite(end.output, cropped_afterwards, "a SLICE after TRANSPOSE_CONV2D")
    if convolution and convolution.op in ("CONV2D", "CONV3D", "TRANSPOSE_CONV2D"):
        channels = block.tensors[end.output].shape[-1]
        for size in dict.fromkeys(x for x in (16 * math.ceil(channels / 32), 16) if x < channels):
            yield Rewrite(end.output, in_channel_groups(size), f"{convolution.op} in groups of {size} channels")
