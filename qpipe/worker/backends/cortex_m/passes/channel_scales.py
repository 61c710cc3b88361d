from collections.abc import Iterator

from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn import functional

from qpipe.fixes import Context, Declined, Repaired
from qpipe.worker.ir import graphs
from qpipe.worker.ir.decompositions import Decomposition
from qpipe.worker.ir.rewrite import Constants
from qpipe.worker.passes.lowering import Lowering

_WORTHWHILE = 2
"""The quantization steps have to get so many times finer, on average."""
_FEWEST_INPUTS = 32
"""A channel's scale takes 8 bytes, which is then at most a quarter of what its weights do."""


class ChannelScales(Lowering):
    """Makes a linear layer a 1x1 convolution, which has a scale for each channel, where one scale loses too much.

    CMSIS-NN's linear kernel, as ExecuTorch calls it, has one scale for all its weights. A few large rows, as a folded
    batch norm leaves, then leave too few integers for all others. The convolution costs 8 bytes for each channel.
    """

    name = "channel-scales"
    kind = "refinement"
    targets = ("cortex-m",)
    satisfies = "quantization-error"
    after = ("shared-weight",)
    before = ("output-scales",)

    below_db: float = 30
    """It acts where one scale leaves the weights with less than this SQNR."""

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node | Repaired | Declined]:
        self._constants = Constants(module)
        yield from super().apply(module, context)

    def decomposition(self, node: Node, context: Context) -> Decomposition | None:
        if not (graphs.is_call(node, "linear") and (choice := context.choice(node)) and choice.per_channel):
            return None
        given = graphs.arguments(node)
        if not all(x in self._constants for x in (given["weight"], given["bias"]) if x):
            return None
        weight = self._constants[given["weight"]]
        if weight.dim() != 2 or weight.shape[1] < _FEWEST_INPUTS:
            return None
        steps = weight.abs().amax(1) / 127
        is_coarse = weight.square().mean() < steps.max() ** 2 / 12 * 10 ** (self.below_db / 10)
        return _convolution if is_coarse and steps.max() > _WORTHWHILE * steps.square().mean().sqrt() else None


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    image = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
    return functional.conv2d(image, weight[:, :, None, None], bias).permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)
