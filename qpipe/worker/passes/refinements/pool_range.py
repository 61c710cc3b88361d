import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn import functional

from qpipe.fixes import Context, Declined, Repaired
from qpipe.worker.analysis import batches, choices, scoring
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.ir import eager, graphs
from qpipe.worker.ir.decompositions import Decomposition
from qpipe.worker.passes.lowering import Lowering
from qpipe.worker.passes.lowerings import _axes
from qpipe.worker.quantize import observers

_LONGEST_WINDOW = 64
"""An Ethos-U takes no higher kernel."""
_WORTHWHILE = 2
"""The scale has to get so many times finer."""


class PoolRange(Lowering):
    """Gives the result of an average pool a scale of its own, where that of its input is too coarse for it.

    The pooling kernels cannot rescale. A global average is often a tenth of the largest value that goes into it, and so
    uses a tenth of the integer range. A layer with equal weights computes the same, and can have any scale.
    """

    name = "pool-range"
    kind = "refinement"
    satisfies = "quantization-error"

    below_db: float = 32
    """It acts if rounding the averages at that scale would by itself leave an output with less than this SQNR."""

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node | Repaired | Declined]:
        ports = observers.at_coded_ports(module)
        pools = [x for x in graphs.calls(module) if _window(x) and _has_bytes(x, context) and not _reaches(x, ports)]
        if not pools:
            return
        rest, inputs = eager.from_here_on(choices.with_scores(module), pools, context.samples())
        by_name = {node.name: node for node in rest.graph.nodes}
        with batches.spooled(inputs) as given:
            steps = _coarse_steps(rest, [by_name[pool.name] for pool in pools], given)
            loses_much = steps and _db_when_rounded(rest, steps, given) < self.below_db
        self._coarse = {pool for pool in pools if by_name[pool.name] in steps}
        if loses_much:
            yield from super().apply(module, context)

    def decomposition(self, node: Node, context: Context) -> Decomposition | None:
        if node not in self._coarse or not (window := _window(node)):
            return None
        (kernel, stride), (_, channels, *sides), shape = window, graphs.shape(graphs.source(node)), graphs.shape(node)

        def by_window(x: Tensor, window: list[int] = kernel) -> Tensor:
            weight = torch.full((channels, 1, *window), 1 / math.prod(window))
            return functional.conv2d(x, weight, stride=stride, groups=channels)

        def by_axis(x: Tensor) -> Tensor:
            """Averages one axis at a time, for which an NPU fetches far fewer weights."""
            for window in [kernel] if 1 in kernel else ([kernel[0], 1], [1, kernel[1]]):
                x = by_window(x, window)
            return _axes.reshaped(x, shape)

        def by_row(x: Tensor) -> Tensor:
            """Averages with a linear layer, which takes a transpose, but has no limit and needs no scratch."""
            return _axes.row_sums(_axes.as_rows(x, (2, 3)), 1 / math.prod(kernel)).reshape(shape)

        if kernel != sides:
            return by_window
        return by_row if max(kernel) > _LONGEST_WINDOW or context.target.transposes_cheaply else by_axis


def _coarse_steps(module: GraphModule, pools: list[Node], samples: Series) -> dict[Node, float]:
    """Gives the quantization step that each pool would share with its input, if its result is much smaller."""
    tensors = [x for pool in pools for x in (graphs.source(pool), pool)]
    reach = torch.zeros(len(tensors), 2)  # below zero, and above it
    for seen in eager.run(eager.revealing(module, tensors), samples):
        reach = reach.maximum(torch.tensor([[-x.min(), x.max()] for x in seen]))
    spans = reach.sum(1).view(-1, 2).tolist()
    return {pool: shared / 255 for pool, (shared, own) in zip(pools, spans, strict=True) if shared > _WORTHWHILE * own}


def _db_when_rounded(module: GraphModule, steps: dict[Node, float], samples: Series) -> float:
    rounding = eager.with_results_tapped(module, {x: eager.rounding(step) for x, step in steps.items()})
    return min(scoring.rewrite_sqnr(*(eager.run(x, samples) for x in (module, rounding))))


def _window(node: Node) -> tuple[list[int], list[int]] | None:
    """Gives the kernel and the stride of a plain average over one image."""
    is_average = graphs.is_call(node, "avg_pool2d", "adaptive_avg_pool2d", "mean")
    if not (is_average and graphs.is_float(graphs.source(node))):
        return None
    given, shape = graphs.arguments(node), graphs.shape(graphs.source(node))
    if len(shape) != 4 or shape[0] != 1:
        return None
    if graphs.is_call(node, "avg_pool2d"):
        is_plain = not (any(graphs.per_axis(given["padding"], 2)) or given["ceil_mode"] or given["divisor_override"])
        kernel = graphs.per_axis(given["kernel_size"], 2)
        stride = graphs.per_axis(given["stride"] or kernel, 2)
    else:
        axes = sorted(axis % 4 for axis in given.get("dim") or ())
        is_plain = axes == [2, 3] if graphs.is_call(node, "mean") else graphs.shape(node)[2:] == [1, 1]
        kernel = stride = shape[2:]
    if not is_plain or (max(kernel) > _LONGEST_WINDOW and kernel != shape[2:]):
        return None
    return kernel, [1, 1] if kernel == shape[2:] else stride


def _has_bytes(node: Node, context: Context) -> bool:
    choice = context.choice(node)
    return bool(choice and choice.scheme != "a16w8")


def _reaches(pool: Node, ports: set[Node]) -> bool:
    """Tells whether a pool shares its scale with one of these inputs and outputs."""

    def sharing(node: Node) -> list[Node]:
        shares = (
            node is pool or graphs.moves_data(node) or graphs.is_call(node, "max_pool2d") or graphs.clamp_bounds(node)
        )
        return [*node.all_input_nodes, *node.users] if shares else []

    return any(x in ports and sharing(x) for x in graphs.reachable(pool, sharing))
