"""Batch norms with no convolution to fold into."""

from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Declined, Fix
from qpipe.worker.ir import graphs
from qpipe.worker.ir.rewrite import Builder, Constants

aten = torch.ops.aten


class BatchNorm(Fix):
    """Turns a batch norm that cannot be folded into a depthwise convolution of size one.

    A batch norm normally disappears into the convolution before it. One that follows a `cat` or an addition, as in
    DenseNet and pre-activation ResNets, has none, and no integer kernel of its own.
    """

    name = "batch-norm"
    kind = "lowering"
    point = "float"
    targets = ("ethos-u", "tosa", "vgf", "cortex-m")
    satisfies = "cpu-fallback"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node | Declined]:
        norms = graphs.calls(module, "batch_norm", "native_batch_norm_legit_no_training")
        constants = Constants(module)
        for node in norms:
            given = graphs.arguments(node)
            source, parameters = (
                given["input"],
                [given[key] for key in ("weight", "bias", "running_mean", "running_var")],
            )
            frozen = not given.get("training") and all(x in constants for x in parameters if x) and all(parameters[2:])
            if _folds(source):
                continue
            if context.stays_float(node) or not frozen:
                yield Declined(node, "the spec keeps it in float" if frozen else "its statistics are not constants")
                continue
            yield node
            weight, bias, mean, variance = (x and constants[x] for x in parameters)
            scale = (1 if weight is None else weight) / (variance + given["eps"]).sqrt()
            shift = (0 if bias is None else bias) - mean * scale
            build, shape = Builder(node), graphs.shape(source)
            picture = source if len(shape) == 4 else build(aten.reshape.default, source, [*shape[:2], -1, 1])
            kernel = build.constant(scale.view(-1, 1, 1, 1))
            result = build(
                aten.conv2d.default, picture, kernel, build.constant(shift), [1, 1], [0, 0], [1, 1], shape[1]
            )
            result = result if len(shape) == 4 else build(aten.reshape.default, result, shape)
            build.replace(result if node.target is aten.batch_norm.default else [result])


def _folds(source: Node) -> bool:
    is_linear = graphs.is_call(source, "linear") and len(graphs.shape(source)) == 2
    return len(source.users) == 1 and (
        is_linear or graphs.is_call(source, "conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d")
    )
