import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import graphs
from qpipe.worker.ir.rewrite import Builder, Constants
from qpipe.worker.passes.refinements import _layers

aten = torch.ops.aten


class SplitProjection(Fix):
    """Splits a linear layer whose result is transposed and taken apart, as into queries, keys and values.

    Each part then has a scale of its own, and is transposed alone and on fewer axes. An NPU takes several times as long
    to transpose the five axes of the joint result as to compute it.
    """

    name = "split-projection"
    kind = "refinement"
    requires = ("integer-only",)
    satisfies = "quantization-error"
    after = ("attention", "matrix-product")
    before = ("equalization",)

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        constants = Constants(module)
        for layer in graphs.calls(module, "linear"):
            if len(parts := _parts(layer)) < 2 or context.stays_float(layer):
                continue
            if not _layers.has_own_weights(layer, constants):
                continue
            width, places = graphs.shape(layer)[-1], {x: _layers.positions(layer, x).flatten() for x in parts}
            channels = {part: (own % width).unique() for part, own in places.items()}
            layouts = {x: _layout(_among(channels[x], places[x], width)) for x in parts}
            are_whole = all(len(places[x]) * width == len(channels[x]) * graphs.value(layer).numel() for x in parts)
            are_apart = len(joined := torch.cat([*channels.values()])) == len(joined.unique())
            if not (
                are_whole and are_apart and all(layouts.values()) and any(len(x or ()) > 1 for x in layouts.values())
            ):
                continue
            yield layer
            given, build = graphs.arguments(layer), Builder(layer)
            for part, layout in layouts.items():
                assert layout
                own = (x and build.parameter(constants[x][channels[part]]) for x in (given["weight"], given["bias"]))
                result = _laid_out(build, build(layer.target, given["input"], *own), layout)
                part.replace_all_uses_with(build.reshape(result, graphs.shape(part)))


def _parts(layer: Node) -> list[Node]:
    """Lists the tensors at which the moves after a layer end. There are none if one is both moved and read."""
    moved = graphs.reachable(layer, lambda x: list(filter(_layers.only_moves, x.users)))
    ends = [x for x in moved if not all(map(_layers.only_moves, x.users))]
    are_tensors = all(isinstance(graphs.value(x), Tensor) and not any(map(graphs.mutates, x.users)) for x in ends)
    return ends if are_tensors else []


def _among(channels: Tensor, places: Tensor, width: int) -> Tensor:
    """Gives the places of these elements in the result of a layer that has only these channels."""
    return places // width * len(channels) + torch.searchsorted(channels, places % width)


def _layout(places: Tensor) -> list[tuple[int, int]] | None:
    """Gives the size and the stride of each axis of the transpose that puts elements in this order, if there is one."""
    axes, rest = list[tuple[int, int]](), places
    while len(rest) > 1 and (stride := int(rest[1] - rest[0])) > 0:
        size = int((rest == rest[0] + stride * torch.arange(len(rest))).cumprod(0).sum())
        axes, rest = [(size, stride), *axes], rest[::size]
    sizes, strides = [size for size, _ in axes], [stride for _, stride in axes]
    if math.prod(sizes) != len(places) or sum((size - 1) * stride for size, stride in axes) >= len(places):
        return None
    return axes if torch.equal(torch.arange(len(places)).as_strided(sizes, strides).flatten(), places) else None


def _laid_out(build: Builder, result: Node, layout: list[tuple[int, int]]) -> Node:
    if len(layout) == 1:
        return result
    stored = sorted(layout, key=lambda axis: -axis[1])
    return build(
        aten.permute.default, build.reshape(result, [size for size, _ in stored]), list(map(stored.index, layout))
    )
