import bisect
import math
from collections.abc import Iterator

from pydantic import PositiveFloat
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix, Repaired
from qpipe.worker.ir import attention, eager, graphs
from qpipe.worker.ir.rewrite import Constants
from qpipe.worker.passes.repairs import _masks

_DEPTHS = [4 * 1.25**level for level in range(22)]
_READERS = ("softmax", "safe_softmax", "logsumexp")


class LargeMask(Fix):
    """Makes a mask before a softmax or `logsumexp` just low enough to work.

    A mask of -1e9 or -inf takes the whole quantized range, so every real logit rounds to the same integer. The mask,
    whether filled in or added, and whether in `scaled_dot_product_attention` or not, is raised as far as it can be
    without any probability changing by more than `leak` on any calibration sample. That is an approximation, and the
    report gives the new value. A mask that comes in through an input as large numbers cannot be repaired; pass it as
    booleans, or as zeros and ones.
    """

    name = "large-mask"
    requires = ("integer-only",)
    satisfies = "quantization-error"
    exact = False
    after = ("*",)
    before = ("computed-weight",)  # while a mask is still a constant of its own

    leak: PositiveFloat = 5e-4
    """No probability may change by more than this."""

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node | Repaired]:
        for node in graphs.calls(module, "scaled_dot_product_attention"):
            given = graphs.arguments(node)
            if (given["attn_mask"] or given["is_causal"]) and not context.stays_float(node):
                attention.spell_out(node)
        constants = Constants(module)
        softmaxes = [node for node in graphs.calls(module, *_READERS) if not context.stays_float(node)]
        masks = list(dict.fromkeys(mask for node in softmaxes for mask in _masks.find(node, constants)))
        if not masks:
            return
        exact = eager.revealing(module, softmaxes)  # which keeps the masks as they are
        setters = [_masks.setter(*mask, constants) for mask in masks]

        def is_deep_enough(depth: float) -> bool:
            for set_depth in setters:
                set_depth(depth)
            runs = (eager.run(x, context.samples()) for x in (exact, eager.revealing(module, softmaxes)))
            # A row that is masked whole is NaN in float, and may be anything.
            return all(
                (old - new).nan_to_num().abs().max() <= self.leak
                for results in zip(*runs, strict=True)
                for old, new in zip(*results, strict=True)
            )

        # One level deeper than these samples need, for the samples to come.
        level = bisect.bisect_left(_DEPTHS, True, key=is_deep_enough) + 1
        depth = _DEPTHS[level] if level < len(_DEPTHS) else math.inf
        for set_depth in setters:
            set_depth(depth)
        note = f"the mask is now {-depth:.3g}, so probabilities change by up to {self.leak}"
        for node, _ in masks:
            yield Repaired(node, note if depth < math.inf else "no smaller mask does the same")
