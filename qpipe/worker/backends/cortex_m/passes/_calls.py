"""Finds the calls that break one of CMSIS-NN's limits, and builds others in their place. Images are NHWC here."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from executorch.exir import memory
from executorch.exir.dialects._ops import ops
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix, Kind
from qpipe.targets.cores import INSTRUCTION_SETS
from qpipe.targets.cortex_m import CMSIS_NN
from qpipe.worker.backends.cortex_m.limits import KernelCall, broken_limits
from qpipe.worker.ir import graphs, origins
from qpipe.worker.ir.rewrite import Builder

aten = ops.edge.aten


class LimitFix(Fix):
    """Rewrites the calls that break those of CMSIS-NN's limits which name it."""

    point = "edge"
    targets: ClassVar[tuple[str, ...]] = ("cortex-m",)
    satisfies = "isa-contract"


class KernelOptimization(Fix):
    kind: ClassVar[Kind] = "optimization"
    point = "edge"
    targets: ClassVar[tuple[str, ...]] = ("cortex-m",)
    satisfies = "budget"


def of(node: Node, context: Context) -> KernelCall:
    given, (isa,) = graphs.arguments(node), context.traits.intersection(INSTRUCTION_SETS)
    shapes = {key: graphs.shape(x) for key, x in given.items() if isinstance(x, Node) and "scratch" not in key}
    return KernelCall.of(origins.op_name(node), isa, shapes | {"out": graphs.shape(node)}, given)


def needing(fix: str, module: GraphModule, context: Context) -> Iterator[tuple[Node, KernelCall]]:
    for node in graphs.calls(module):
        if graphs.schema(node) and CMSIS_NN.has(graphs.schema(node).name):
            call = of(node, context)
            if any(limit.fix == fix for limit in broken_limits(call)):
                yield node, call


def again(build: Builder, **changes: Any) -> Node:
    """Repeats a call with other arguments, and with scratch buffers of its own, which the backend sizes later."""
    given = graphs.arguments(build.like)
    scratch = {key: build(memory.alloc, *x.args) for key, x in given.items() if key.endswith("scratch")}
    return build(build.like.target, *(given | scratch | changes).values())


def viewed(build: Builder, node: Node, shape: Sequence[int]) -> Node:
    return build(aten.view_copy.default, node, list(shape))


def cropped(build: Builder, node: Node, axis: int, start: int, stop: int) -> Node:
    if start <= 0 and stop >= graphs.shape(node)[axis]:
        return node
    return build(aten.slice_copy.Tensor, node, axis, max(start, 0), min(stop, graphs.shape(node)[axis]))


def padded(build: Builder, node: Node, call: KernelCall, amounts: Sequence[int]) -> Node:
    """Pads with the code of zero, as the convolution itself would."""
    top, left, bottom, right = amounts
    if not any(amounts):
        return node
    return build(aten.constant_pad_nd.default, node, [0, 0, left, right, top, bottom], -call.options["input_offset"])
