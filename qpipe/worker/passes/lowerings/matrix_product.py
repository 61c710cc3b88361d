import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from qpipe.fixes import Context
from qpipe.worker.ir import decompositions, graphs
from qpipe.worker.ir.decompositions import Decomposition
from qpipe.worker.ir.origins import op_name
from qpipe.worker.passes.lowering import Lowering, lacks
from qpipe.worker.passes.lowerings import _axes

_COMPOSED = ("einsum", "tensordot", "inner", "outer", "linalg_matmul", "linalg_vecdot")


class MatrixProduct(Lowering):
    """Rewrites `einsum`, `matmul` and the like as a linear layer, or as a product of two equal batches.

    Those are the two that have integer kernels. A constant on either side becomes a linear layer's weight. Vectors get
    a second axis, and batches that broadcast are expanded.
    """

    name = "matrix-product"

    def decomposition(self, node: Node, context: Context) -> Decomposition | None:
        name = op_name(node)
        if name in _COMPOSED:
            return decompositions.Opened(node.target)
        if name in ("matmul", "mm", "bmm", "mv", "dot"):
            return None if _is_taken(node, context) else lambda left, **others: _product(left, *others.values())
        if name == "permute" and len(graphs.shape(node)) > 4 and 1 in graphs.shape(node):  # `einsum` leaves such axes
            return lambda x, dims: _axes.permuted(x, [axis % x.dim() for axis in dims])
        return _BY_NAME.get(name) if lacks(node, context) else None


def _is_taken(node: Node, context: Context) -> bool:
    operands: Any = node.args
    left, right = map(graphs.shape, operands)
    if min(len(left), len(right)) < 2 or any(_is_weight(x) and math.prod(graphs.shape(x)[:-2]) == 1 for x in operands):
        return False
    return not lacks(node, context) or (len(left) == len(right) > 2 and left[:-2] == right[:-2])


def _is_weight(node: Node) -> bool:
    while graphs.moves_data(node) and len(node.all_input_nodes) == 1:
        node = graphs.source(node)
    assert node.graph.owning_module
    return node.op == "get_attr" and node.target not in graphs.written_buffers(node.graph.owning_module)


def _product(left: Tensor, right: Tensor) -> Tensor:
    shape = torch.matmul(left.to("meta"), right.to("meta")).shape
    rows = left.reshape(1, -1) if left.dim() == 1 else left
    columns = right.reshape(-1, 1) if right.dim() == 1 else right
    if decompositions.is_constant(right) and columns.shape[:-2].numel() == 1:
        result = functional.linear(rows, columns.reshape(columns.shape[-2:]).T)
    elif decompositions.is_constant(left) and rows.shape[:-2].numel() == 1:
        result = _axes.moved(functional.linear(_axes.moved(columns, -2, -1), rows.reshape(rows.shape[-2:])), -2, -1)
    else:
        batch = torch.broadcast_shapes(rows.shape[:-2], columns.shape[:-2])
        result = torch.bmm(_batched(rows, batch), _batched(columns, batch))
    return _axes.reshaped(result, shape)


def _batched(x: Tensor, batch: torch.Size) -> Tensor:
    if x.shape[:-2].numel() < batch.numel():
        x = x.expand(*batch, -1, -1)
    return _axes.reshaped(x, [batch.numel(), *x.shape[-2:]])


def _with_sum(summand: Tensor, beta: float, alpha: float, **factors: Tensor) -> Tensor:
    product = _product(*factors.values())
    if alpha != 1:
        product = product * alpha
    return product + (summand if beta == 1 else summand * beta) if beta else product


def _bilinear(first: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs, size, other = weight.shape
    halfway = functional.linear(first.reshape(-1, size), weight.transpose(1, 2).reshape(-1, size))
    result = torch.bmm(halfway.reshape(-1, outputs, other), input2.reshape(-1, other, 1))
    result = result.reshape(*first.shape[:-1], outputs)
    return result if bias is None else result + bias.expand(result.shape)


_BY_NAME: dict[str, Decomposition] = {
    "baddbmm": _with_sum,
    "addmm": _with_sum,
    "addmv": _with_sum,
    "bilinear": _bilinear,
}
