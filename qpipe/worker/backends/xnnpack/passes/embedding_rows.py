from collections.abc import Iterator

import torch
from executorch.exir import passes  # noqa: F401 (defines the operators)
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import graphs
from qpipe.worker.ir.rewrite import Builder, Constants

_GROUP = 32


class EmbeddingRows(Fix):
    """Stores an embedding's table quantized, with a scale for each row, and converts only the rows that are looked up.

    XNNPACK's quantizer leaves the table in float, and it is half of a small language model. With `weight_bits: 4`, each
    32 values of a row have a scale. Firmware needs ExecuTorch's quantized kernels for it.
    """

    name = "embedding-rows"
    kind = "lowering"
    point = "converted"
    targets = ("xnnpack",)
    satisfies = "cpu-fallback"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        constants = Constants(module)
        for node in graphs.calls(module, "embedding"):
            table, indices = (graphs.arguments(node)[name] for name in ("weight", "indices"))
            if node in constants or table not in constants or not graphs.is_float(node) or context.stays_float(node):
                continue
            yield node
            build, values = Builder(node), constants[table]
            if graphs.value(indices).dtype != torch.int64:
                indices = build(torch.ops.aten.to.dtype, indices, torch.int64)
            is_narrow = context.weight_bits(node) == 4 and values.shape[1] % 2 == 0
            operator = getattr(torch.ops.quantized_decomposed, "embedding_4bit" if is_narrow else "embedding_byte")
            codes, scales, limits = _in_nibbles(values) if is_narrow else _in_bytes(values)
            build.replace(
                build(operator.default, build.constant(codes), build.constant(scales), None, *limits, indices)
            )


def _rounded(groups: Tensor, highest: int) -> tuple[Tensor, Tensor]:
    scales = (groups.abs().amax(-1, keepdim=True) / highest).clamp(min=torch.finfo(torch.float32).tiny)
    return (groups / scales).round().flatten(1), scales.squeeze(-1)


def _in_bytes(table: Tensor) -> tuple[Tensor, Tensor, tuple[int, int]]:
    codes, scales = _rounded(table, 127)
    return codes.to(torch.int8), scales, (-128, 127)


def _in_nibbles(table: Tensor) -> tuple[Tensor, Tensor, tuple[int, int]]:
    """Packs two codes into a byte, the first in its upper half, and each moved up by 8."""
    codes, scales = _rounded(table.unflatten(1, (-1, _GROUP)) if table.shape[1] % _GROUP == 0 else table, 7)
    return (16 * (codes[:, 0::2] + 8) + codes[:, 1::2] + 8).to(torch.uint8), scales, (-8, 7)
