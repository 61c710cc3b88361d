from collections.abc import Iterator

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn import functional

from qpipe.fixes import Context, Declined, Repaired
from qpipe.worker.ir import eager, graphs
from qpipe.worker.ir.decompositions import Decomposition, Refused
from qpipe.worker.passes.lowering import Lowering

_COARSE = 0.1
"""The squares are too coarse if their quantization step exceeds this share of the quietest token's variance."""
_NEGLIGIBLE = 1e-3
"""An epsilon is negligible up to this share of the quietest token's variance."""


class TokenScales(Lowering):
    """Divides each token by its largest value before a 16-bit LayerNorm or RMSNorm, where a few tokens are far louder.

    A transformer keeps values in the hundreds in one or two tokens. Their squares then set a quantization step that is
    larger than the whole variance of any other token. A norm undoes any factor, so this one changes nothing but its
    epsilon, and need not be precise. It costs four more operators for each such norm.
    """

    name = "token-scales"
    kind = "refinement"
    requires = ("tosa-delegate",)
    exact = False
    satisfies = "quantization-error"
    before = ("recurrent-layer", "normalization")  # while each layer is still one call

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node | Repaired | Declined]:
        norms = [x for x in graphs.calls(module, "layer_norm", "rms_norm") if _has_wide_rows(x, context)]
        self._quietest = _uneven(module, norms, context) if norms else {}
        if self._quietest:
            yield from super().apply(module, context)

    def decomposition(self, node: Node, context: Context) -> Decomposition | None:
        if not (variance := self._quietest.get(node)):
            return None
        given, width = graphs.arguments(node), graphs.shape(node)[-1]

        def scaled(x: Tensor) -> Tensor:
            if (given["eps"] or 0) > _NEGLIGIBLE * variance:
                raise Refused("its epsilon matters to the quietest tokens")
            return x * x.abs().amax(-1, keepdim=True).clamp(min=variance**0.5).reciprocal()

        def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
            return functional.layer_norm(scaled(x), [width], weight, bias, _NEGLIGIBLE**2 / width)

        def rms_norm(x: Tensor, weight: Tensor | None) -> Tensor:
            return functional.rms_norm(scaled(x), [width], weight, _NEGLIGIBLE**2 / width)

        return layer_norm if graphs.is_call(node, "layer_norm") else rms_norm


def _has_wide_rows(norm: Node, context: Context) -> bool:
    choice = context.choice(norm)
    return bool(choice and choice.scheme == "a16w8" and len(graphs.arguments(norm)["normalized_shape"]) == 1)


def _uneven(module: GraphModule, norms: list[Node], context: Context) -> dict[Node, float]:
    """Gives the variance of the quietest token that is not silent, for each norm whose squares would be too coarse."""
    largest, quietest = dict.fromkeys(norms, 0.0), dict.fromkeys(norms, graphs.INFINITY)
    inputs = eager.revealing(module, list(map(graphs.source, norms)))
    for tensors in eager.run(inputs, context.samples()):
        for norm, x in zip(norms, tensors, strict=True):
            squares = (x - x.mean(-1, keepdim=True) if graphs.is_call(norm, "layer_norm") else x).square()
            variances = squares.mean(-1)
            largest[norm] = max(largest[norm], float(squares.max()))
            quietest[norm] = min(quietest[norm], float(torch.where(variances > 0, variances, torch.inf).min()))
    return {x: quietest[x] for x in norms if largest[x] / torch.iinfo(torch.int16).max > _COARSE * quietest[x]}
