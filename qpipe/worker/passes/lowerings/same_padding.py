from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import graphs
from qpipe.worker.ir.rewrite import Builder

aten = torch.ops.aten
_NUMERIC = {
    aten.conv1d.padding: aten.conv1d.default,
    aten.conv2d.padding: aten.conv2d.default,
    aten.conv3d.padding: aten.conv3d.default,
}


class SamePadding(Fix):
    """Replaces `padding="same"` and `padding="valid"` with numbers.

    A convolution with named padding is another operator, which some quantizers do not know. Where "same" is uneven, it
    falls apart after quantization into a pad and a convolution with no quantized tensor between them, and both stay in
    float.
    """

    name = "same-padding"
    kind = "lowering"
    satisfies = "cpu-fallback"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        for node in graphs.calls(module):
            if node.target not in _NUMERIC:
                continue
            given, kernel = graphs.arguments(node), graphs.shape(graphs.arguments(node)["weight"])[2:]
            dilation = graphs.per_axis(given["dilation"], len(kernel))
            totals = [
                spacing * (size - 1) if given["padding"] == "same" else 0
                for size, spacing in zip(kernel, dilation, strict=True)
            ]
            uneven = [amount for total in reversed(totals) for amount in (0, total % 2)]
            if node.target in context.annotated and not any(uneven):
                continue
            yield node
            build, source, padding = Builder(node), given["input"], [total // 2 for total in totals]
            if any(uneven):  # all in one pad, which a backend may be able to fold into the convolution
                amounts = [amount for total in reversed(totals) for amount in (total // 2, total - total // 2)]
                source, padding = build(aten.pad.default, source, amounts), [0] * len(kernel)
            geometry = graphs.per_axis(given["stride"], len(kernel)), padding, dilation, given["groups"]
            build.replace(build(_NUMERIC[node.target], source, given["weight"], given["bias"], *geometry))
