import itertools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn import functional

from qpipe.fixes import Context, Declined, Repaired
from qpipe.worker.analysis import channel_ranges, choices, scoring
from qpipe.worker.ir import eager, graphs
from qpipe.worker.ir.channels import Channels
from qpipe.worker.ir.decompositions import Decomposition
from qpipe.worker.ir.origins import op_name
from qpipe.worker.passes.lowering import Lowering
from qpipe.worker.passes.lowerings import _axes

_GATES: dict[str, tuple[Callable[[Tensor], Tensor], float]] = {
    "hardswish": (functional.hardsigmoid, 3),
    "silu": (torch.sigmoid, 8),
    "gelu": (lambda x: (1 + torch.erf(x * math.sqrt(0.5))) / 2, 4),
    "mish": (lambda x: functional.softplus(x).tanh(), 8),
}
"""Each activation is its argument times this gate, which is flat beyond this distance from zero."""
_UNEVEN = 8
"""The loudest channel has to be so many times the median one."""
_SAMPLES = 16


class GatedActivation(Lowering):
    """Rewrites Hardswish, SiLU, GELU or Mish as its argument times a gate, where the channels differ greatly in size.

    No scale passes through such an activation, but one does pass through the product, so `equalization` can then give
    each channel its own. A depthwise layer undoes the scales for the gate alone. That makes three passes over the
    tensor in place of one. Targets that have 16 bits use those instead.
    """

    name = "gated-activation"
    kind = "refinement"
    targets = ("cortex-m",)
    satisfies = "quantization-error"
    exact = False
    after = ("split-projection",)
    before = ("equalization",)

    below_db: float = 30
    """It acts on an activation if rounding around it would by itself leave an output with less than this SQNR."""

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node | Repaired | Declined]:
        if not (calls := [x for x in graphs.calls(module, *_GATES) if not context.stays_float(x)]):
            return
        labels = Channels(module, lambda x: not context.stays_float(x), through=calls).labels
        self._axes = {x: axis for x in calls if x in labels and (axis := _channel_axis(labels[x])) is not None}
        shapes = {x: labels[call].shape for call in self._axes for x in (graphs.source(call), call)}
        samples = list(itertools.islice(context.samples(), _SAMPLES)) if shapes else []
        ranges, _ = channel_ranges.measure(module, shapes, samples, ())
        scored = choices.with_scores(module)
        exact = list(eager.run(scored, samples))

        def loses_much(call: Node) -> bool:
            if not (peaks := ranges[graphs.source(call)].peak).max() > _UNEVEN * peaks.median():
                return False
            steps = {x: (ranges[x].high.max() - ranges[x].low.min()) / 255 for x in (graphs.source(call), call)}
            rounded = eager.with_results_tapped(scored, {x: eager.rounding(step) for x, step in steps.items() if step})
            return min(scoring.rewrite_sqnr(exact, eager.run(rounded, samples))) < self.below_db

        self._axes = {call: axis for call, axis in self._axes.items() if loses_much(call)}
        if self._axes:
            yield from super().apply(module, context)

    def decomposition(self, node: Node, context: Context) -> Decomposition | None:
        if (axis := self._axes.get(node)) is None:
            return None
        (gate, reach), axis = _GATES[op_name(node)], axis % len(graphs.shape(node))

        def gated(x: Tensor) -> Tensor:
            # One image of this many channels, which channels-last kernels read as it lies.
            image = x if axis == 1 else _axes.moved(_axes.moved(x, axis, -1).reshape(1, 1, -1, x.shape[axis]), -1, 1)
            argument = functional.hardtanh(_axes.by_channel(image, torch.ones(x.shape[axis])), -reach, reach)
            if axis != 1:
                shape = [*x.shape[:axis], *x.shape[axis + 1 :], x.shape[axis]]
                argument = _axes.moved(_axes.moved(argument, 1, -1).reshape(shape), -1, axis)
            return x * gate(argument)

        return gated


def _channel_axis(labels: Tensor) -> int | None:
    axes = [axis - labels.dim() for axis, size in enumerate(labels.shape) if size > 1]
    return axes[0] if len(axes) == 1 else None
