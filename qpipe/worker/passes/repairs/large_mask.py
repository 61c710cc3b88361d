import bisect
import math
from collections.abc import Iterator
from typing import Any

import torch
from pydantic import PositiveFloat
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix, Repaired
from qpipe.worker.ir import attention, eager, graphs
from qpipe.worker.ir.rewrite import Builder, Constants

_DEPTHS = [4 * 1.25**level for level in range(22)]
_LARGE = 50
_CARRIERS = ("add", "sub", "rsub", "mul", "div", "masked_fill", "where", "to", "type_as", "baddbmm", "full_like", "neg")


class LargeMask(Fix):
    """Makes a mask before a softmax just low enough to work.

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
        softmaxes = [node for node in graphs.calls(module, "softmax", "safe_softmax") if not context.stays_float(node)]
        masks = list(dict.fromkeys(mask for node in softmaxes for mask in _masks(node, constants)))
        if not masks:
            return
        exact = eager.revealing(module, softmaxes)  # which keeps the masks as they are
        setters = [_setter(*mask, constants) for mask in masks]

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


def _masks(softmax: Node, constants: Constants) -> Iterator[tuple[Node, int]]:
    """Yields each large constant on the way to a softmax, as a node and the position of its argument."""

    def carries(node: Node) -> bool:
        return node not in constants and (
            node is softmax or graphs.is_call(node, *_CARRIERS) or graphs.moves_data(node)
        )

    for node in graphs.reachable(softmax, lambda node: [x for x in node.all_input_nodes if carries(x)]):
        if not graphs.is_call(node, *_CARRIERS) or graphs.is_call(node, "div", "to", "type_as"):
            continue
        # A mask is negative, unless it is about to be subtracted or multiplied by a negative number.
        either_sign = graphs.is_call(node, "sub", "mul")
        for position, argument in enumerate(node.args):
            value = constants[argument] if isinstance(argument, Node) and argument in constants else argument
            if isinstance(value, int | float) or (
                isinstance(value, Tensor) and value.is_floating_point() and value.numel()
            ):
                values = torch.as_tensor(value, dtype=torch.float64)
                if values.min() <= -_LARGE or (either_sign and values.max() >= _LARGE**2):
                    yield node, position


def _setter(node: Node, position: int, constants: Constants) -> Any:
    argument: Any = node.args[position]
    if not isinstance(argument, Node):
        return lambda depth: node.update_arg(position, max(-depth, min(depth, float(argument))))
    original = constants[argument]
    node.update_arg(position, own := Builder(node).constant(original))
    return lambda depth: constants[own].copy_(
        torch.where(original.abs() >= _LARGE, original.clamp(-depth, depth), original)
    )
