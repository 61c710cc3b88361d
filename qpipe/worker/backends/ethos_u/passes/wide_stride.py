import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Declined, Fix, Repaired
from qpipe.worker.ir import graphs
from qpipe.worker.ir.rewrite import Builder

aten = torch.ops.aten
_LIMIT = 3


class WideStride(Fix):
    """Brings pooling and convolution strides down to the NPU's limit of 3.

    With a wider stride, pooling falls back to float on the CPU, and a depthwise convolution fails in Vela. Where there
    is only one window, as in a global pool, the stride does not matter and becomes 1, for free. Otherwise the operator
    runs with a narrower stride and a slice drops the extra results; the report says how much more work that is.
    """

    name = "wide-stride"
    kind = "lowering"
    targets = ("u55",)
    satisfies = "cpu-fallback"
    after = ("pooling",)  # its pools may have wide strides too
    before = ("output-scales",)

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node | Repaired | Declined]:
        for node in graphs.calls(module, "avg_pool2d", "max_pool2d", "max_pool1d", "conv1d", "conv2d"):
            given = graphs.arguments(node)
            axes = 1 if "1d" in str(node.target) else 2
            strides = graphs.per_axis(given["stride"] or given["kernel_size"], axes)
            if max(strides) <= _LIMIT:
                continue
            if context.stays_float(node):
                yield Declined(node, "the spec keeps it in float")
                continue
            if _backend_copes(node, given, axes):
                yield Declined(node, "Vela splits this one itself")
                continue
            counts = graphs.shape(node)[-axes:]
            narrow = [_narrowed(stride, count) for stride, count in zip(strides, counts, strict=True)]
            build, source = Builder(node), graphs.source(node)
            if not given.get("ceil_mode"):
                source = _trimmed(build, source, given, strides, counts)
            result = build(node.target, *(given | {next(iter(given)): source, "stride": narrow}).values())
            work = math.prod(graphs.shape(result)[-axes:]) / math.prod(counts)
            if any(
                (have - 1) * new < (need - 1) * old
                for have, need, new, old in zip(graphs.shape(result)[-axes:], counts, narrow, strides, strict=True)
            ):
                yield Declined(node, "ceil mode gives it a last window that a narrower stride does not have")
                continue
            for axis, count, ratio in zip(range(-axes, 0), counts, map(int.__floordiv__, strides, narrow), strict=True):
                if graphs.shape(result)[axis] != count:
                    result = build(
                        aten.slice.Tensor, result, axis, 0, (count - 1) * ratio + 1, ratio if count > 1 else 1
                    )
            yield Repaired(node, f"{work:.1f} times the work, for a stride of {strides}") if work > 1 else node
            build.replace(result)


def _narrowed(stride: int, windows: int) -> int:
    if stride <= _LIMIT:
        return stride
    return 1 if windows == 1 else max(divisor for divisor in range(1, _LIMIT + 1) if stride % divisor == 0)


def _backend_copes(node: Node, given: dict[str, Any], axes: int) -> bool:
    """Vela splits an ordinary convolution that is neither padded nor dilated, as in a vision transformer's stem."""
    if not graphs.is_call(node, "conv1d", "conv2d"):
        return False
    padding, dilation = (set(graphs.per_axis(given[key], axes)) for key in ("padding", "dilation"))
    return (padding, dilation, given["groups"]) == ({0}, {1}, 1) and graphs.shape(given["input"])[1] > 1


def _trimmed(build: Builder, source: Node, given: dict[str, Any], strides: list[int], counts: list[int]) -> Node:
    """Crops the rows and columns that no window reaches, which a narrower stride would make windows of."""
    axes = len(strides)
    kernel = graphs.shape(given["weight"])[2:] if "weight" in given else graphs.per_axis(given["kernel_size"], axes)
    padding, dilation = (graphs.per_axis(given.get(key, 1), axes) for key in ("padding", "dilation"))
    for at in range(axes):
        used = (counts[at] - 1) * strides[at] + dilation[at] * (kernel[at] - 1) + 1
        if not padding[at] and used < graphs.shape(source)[at - axes]:
            source = build(aten.slice.Tensor, source, at - axes, 0, used)
    return source
