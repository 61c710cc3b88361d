"""Lowers pools to the one kind that has integer kernels: two-dimensional, over one image."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Declined, Fix
from qpipe.worker.ir import graphs, patterns
from qpipe.worker.ir.decompositions import Decomposition
from qpipe.worker.ir.rewrite import Builder
from qpipe.worker.passes.lowering import Lowering
from qpipe.worker.passes.lowerings import _axes

aten = torch.ops.aten
_EVERYWHERE = ("avg_pool1d", "adaptive_avg_pool1d", "adaptive_max_pool1d", "adaptive_max_pool2d")
_ON_SOME_TARGETS = ("max_pool1d", "adaptive_avg_pool2d", "mean")


class Pooling(Fix):
    """Rewrites one-dimensional and adaptive pooling, and on Cortex-M a mean, as two-dimensional pooling.

    No other pooling has integer kernels. Adaptive pooling qualifies where its windows are all of one size, and a mean
    where its axes are adjacent. `uneven-pooling` and `reduction` have the others.
    """

    name = "pooling"
    kind = "lowering"
    requires = ("integer-only",)
    satisfies = "cpu-fallback"
    after = ("canonical-op",)  # it matches one spelling of each operator

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node | Declined]:
        lacking = [name for name in _ON_SOME_TARGETS if name in context.target.lacks]
        for node in graphs.calls(module, *_EVERYWHERE, *lacking):
            if not graphs.is_float(graphs.source(node)):
                continue
            if why := _obstacle(node, context):
                yield Declined(node, why)
                continue
            if not (plan := _mean(node) if graphs.is_call(node, "mean") else _pool(node)):
                continue
            yield node
            (shape, *geometry), build, result = plan, Builder(node), graphs.value(node)
            pool = aten.max_pool2d.default if "max" in str(node.target) else aten.avg_pool2d.default
            pooled = build(pool, build.reshape(graphs.source(node), shape), *geometry)
            pooled = build.reshape(pooled, (result if isinstance(result, torch.Tensor) else result[0]).shape)
            build.replace(pooled if isinstance(result, torch.Tensor) else [pooled, pooled])


def _obstacle(node: Node, context: Context) -> str | None:
    given, shape = graphs.arguments(node), graphs.shape(graphs.source(node))
    if context.stays_float(node):
        return "the spec keeps it in float"
    if patterns.gives_indices(node):
        return "its indices are used"
    if "output_size" in given:
        counts = graphs.per_axis(given["output_size"], _pooled_axes(node))
        if any(size % count for size, count in zip(shape[-len(counts) :], counts, strict=True)):
            return "its windows are not all of one size"
    if graphs.is_call(node, "mean"):
        axes = _axes.listed(graphs.value(graphs.source(node)), given.get("dim"))
        if given["dtype"]:
            return "it changes the type"
        if not axes or axes[-1] - axes[0] != len(axes) - 1:
            return "its axes are not adjacent"
    return None


def _pooled_axes(node: Node) -> int:
    return 1 if "1d" in str(node.target) else 2


def _pool(node: Node) -> tuple[Any, ...] | None:
    """Gives the shape for the input, then the 2-D operator's arguments, or None if the target has the pool as it is."""
    given, shape, axes = graphs.arguments(node), graphs.shape(graphs.source(node)), _pooled_axes(node)
    image = [*[1] * (axes + 2 - len(shape)), *shape[:-axes], *[1] * (2 - axes), *shape[-axes:]]
    if "output_size" in given:
        counts = [*[1] * (2 - axes), *graphs.per_axis(given["output_size"], axes)]
        if graphs.is_call(node, "adaptive_avg_pool2d") and counts == [1, 1]:
            return None
        window = [size // count for size, count in zip(image[2:], counts, strict=True)]
        return image, window, window
    (kernel,), (padding,) = graphs.per_axis(given["kernel_size"], 1), graphs.per_axis(given["padding"], 1)
    (stride,) = graphs.per_axis(given["stride"] or kernel, 1)
    geometry = image, [1, kernel], [1, stride], [0, padding]
    if "dilation" in given:
        return *geometry, [1, *graphs.per_axis(given["dilation"], 1)], given["ceil_mode"]
    return *geometry, given["ceil_mode"], given["count_include_pad"]


def _mean(node: Node) -> tuple[Any, ...] | None:
    source = graphs.source(node)
    shape, axes = graphs.shape(source), _axes.listed(graphs.value(source), graphs.arguments(node).get("dim"))
    if (len(shape), axes) == (4, [2, 3]):
        return None
    before, size, after = map(math.prod, (shape[: axes[0]], shape[axes[0] : axes[-1] + 1], shape[axes[-1] + 1 :]))
    return [1, before, size, after], [size, 1], [1, 1]


class BatchPooling(Lowering):
    """Pools a batch of images, or one without a batch axis, as a single image with all their channels.

    The Ethos-U55 and U65 average only one image at a time, and no integer kernel takes three axes.
    """

    name = "batch-pooling"

    def decomposition(self, node: Node, context: Context) -> Decomposition | None:
        if not graphs.is_call(node, "avg_pool2d", "adaptive_avg_pool2d", "max_pool2d"):
            return None
        shape = graphs.shape(node)
        if len(shape) == 4 and (shape[0] == 1 or context.target.takes_batches):
            return None
        pool: Any = node.target
        return lambda x, **options: pool(x.reshape(1, -1, *x.shape[-2:]), **options).reshape(shape)
