from collections.abc import Iterator

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Declined, Repaired
from qpipe.worker.ir import eager, graphs
from qpipe.worker.ir.decompositions import Decomposition
from qpipe.worker.passes.lowering import Lowering
from qpipe.worker.passes.lowerings import normalization

_COARSE = 0.1
"""The squares are too coarse if their quantization step exceeds this share of the quietest token's variance."""
_PEAK = 8
"""Each token gets this largest value. No 16-bit step is under 2^-12, which would be coarse for a smaller variance."""
_NEGLIGIBLE = 1e-3
"""An epsilon is negligible up to this share of the quietest token's variance."""


class TokenScales(Lowering):
    """Divides each token by its largest value before a 16-bit LayerNorm or RMSNorm, where a few tokens are far louder.

    A transformer keeps values in the hundreds in one or two tokens. Their squares then set a quantization step that is
    larger than the whole variance of any other token. A norm undoes any factor, if its epsilon is scaled too, so
    this one need not be precise. It costs five more operators for each such norm, and two for an epsilon that matters.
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

        def scaled(x: Tensor) -> tuple[Tensor, float | Tensor]:
            """Gives the scaled tokens, and the epsilon that goes with them."""
            factors = x.abs().amax(-1, keepdim=True).clamp(min=variance**0.5).reciprocal() * _PEAK
            if (eps := given["eps"] or 0) <= _NEGLIGIBLE * variance:
                return x * factors, (_PEAK * _NEGLIGIBLE) ** 2 / width
            roots = factors.reshape(-1, 1) * eps**0.5
            return x * factors, roots * roots

        def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
            tokens, eps = scaled(x)
            return normalization.layer_norm(tokens, [width], weight, bias, eps, by_dot_product=False)

        def rms_norm(x: Tensor, weight: Tensor | None) -> Tensor:
            tokens, eps = scaled(x)
            return normalization.rms_norm(tokens, [width], weight, eps, by_dot_product=False)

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
