from collections.abc import Iterator
from typing import Any

from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Declined, Fix
from qpipe.worker.ir import graphs, patterns
from qpipe.worker.ir.rewrite import Builder

_TO_NHWC = [0, 2, 3, 1]


class FoldPadding(Fix):
    """Folds zero padding into the convolution after it.

    PyTorch convolutions pad both sides alike, so models from TensorFlow, and even kernels with `padding="same"`, have
    a separate pad. The NPU does that as up to five copies, although a TOSA convolution can pad each side differently
    at no cost.
    """

    name = "fold-padding"
    kind = "optimization"
    point = "tosa"
    targets = ("ethos-u",)
    satisfies = "budget"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node | Declined]:
        for convolution in graphs.calls(module, "CONV2D", "DEPTHWISE_CONV2D"):
            arguments: Any = convolution.args
            turn, weight, _, _, own, dilation = arguments[:6]
            if not (graphs.is_call(turn, "permute") and list(turn.args[1]) == _TO_NHWC and len(turn.users) == 1):
                continue
            if not (amounts := _zero_padding(pad := graphs.source(turn))):
                continue
            total = [first + second for first, second in zip(own, amounts, strict=True)]
            kernel = graphs.shape(weight)[0 if graphs.is_call(convolution, "DEPTHWISE_CONV2D") else 1 :]
            # The NPU pads by up to half a window, which is all that "same" needs.
            limits = [(dilation[axis] * (kernel[axis] - 1) + 1) // 2 for axis in (0, 0, 1, 1)]
            if all(amount <= limit for amount, limit in zip(total, limits, strict=True)):
                yield pad
                build = Builder(turn)
                unpadded = build(turn.target, graphs.source(pad), _TO_NHWC)
                unpadded.meta = turn.meta | {"val": graphs.value(unpadded)}
                build.replace(unpadded)
                convolution.update_arg(4, total)
            else:
                yield Declined(pad, "the NPU pads by at most half a window")


def _zero_padding(node: Node) -> list[int] | None:
    """Gives the padding at the top, bottom, left and right, if the node only adds zeros around an image."""
    if not patterns.is_constant_pad(node):
        return None
    given = graphs.arguments(node)
    amounts: list[int] = [*given["pad"], 0, 0]
    left, right, top, bottom, *others = amounts
    return None if given["value"] or any(others) or min(amounts) < 0 else [top, bottom, left, right]
