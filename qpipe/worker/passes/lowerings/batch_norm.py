from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Declined, Fix
from qpipe.worker.ir import graphs, patterns, products
from qpipe.worker.ir.rewrite import Builder, Constants
from qpipe.worker.passes.lowering import fold_norm

aten = torch.ops.aten


class BatchNorm(Fix):
    """Turns a batch norm that cannot be folded into a 1x1 depthwise convolution.

    A batch norm normally disappears into the convolution before it. One that follows a `cat` or an addition, as in
    DenseNet and pre-activation ResNets, has none, and no integer kernel of its own.

    The quantizer also folds a norm into a convolution that has other readers, such as a skip connection, and they then
    get the normalized values. Such a norm is rewritten on XNNPACK too, and where the spec keeps it in float.
    The quantizer fails to fold one into a grouped transposed convolution, so this fix does that.
    """

    name = "batch-norm"
    kind = "lowering"
    requires = ("integer-kernels",)
    satisfies = "cpu-fallback"
    after = ("transposed-convolution", "volume-layer")  # they decide which convolutions take their norms in

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node | Declined]:
        norms = list(filter(patterns.is_norm, graphs.calls(module)))
        constants = Constants(module)
        for node in norms:
            source, frozen = graphs.source(node), patterns.frozen_norm(node, constants)
            if frozen and _folds(source) and _is_grouped_and_transposed(source):
                yield node
                fold_norm(node, source, constants)
                continue
            is_at_risk = _would_be_misfolded(source)
            if _folds(source) or (context.target.takes_float and not is_at_risk):
                continue
            if not frozen or (context.stays_float(node) and not is_at_risk):
                yield Declined(node, "the spec keeps it in float" if frozen else "its statistics are not constants")
                continue
            yield node
            scale, shift = frozen
            build, shape = Builder(node), graphs.shape(source)
            image = source if len(shape) == 4 else build(aten.reshape.default, source, [*shape[:2], -1, 1])
            kernel, bias = build.constant(scale.view(-1, 1, 1, 1)), build.constant(shift)
            result = build(aten.conv2d.default, image, kernel, bias, [1, 1], [0, 0], [1, 1], shape[1])
            result = build.reshape(result, shape)
            build.replace(result if node.target is aten.batch_norm.default else [result])


def _folds(source: Node) -> bool:
    return len(source.users) == 1 and patterns.takes_a_norm_in(source) and not graphs.is_call(source, "conv3d")


def _is_grouped_and_transposed(layer: Node) -> bool:
    return products.output_axis(layer) == 1 and products.groups(layer) > 1


def _would_be_misfolded(source: Node) -> bool:
    """Tells whether a norm would be folded into a layer that has other readers, or that has taken one in already."""
    if graphs.is_call(source, "getitem"):
        source = graphs.source(source)
    if patterns.is_norm(source):
        return patterns.takes_a_norm_in(graphs.source(source))
    return len(source.users) > 1 and patterns.takes_a_norm_in(source)
