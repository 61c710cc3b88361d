from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from qpipe.fixes import Context
from qpipe.worker.ir import decompositions
from qpipe.worker.ir.decompositions import Decomposition
from qpipe.worker.ir.origins import op_name
from qpipe.worker.passes.lowering import Lowering, lacks
from qpipe.worker.passes.lowerings import _axes

_MEAN, _MAX = 1, 2


class EmbeddingTable(Lowering):
    """Stores an embedding's table quantized, and looks its rows up without converting them to float.

    The table is a quarter of its float size, and its range covers the rows that no calibration sample has. Bags of
    different sizes, or whose offsets come at run time, are summed by a matrix that says which rows each one holds.
    """

    name = "embedding-table"

    def decomposition(self, node: Node, context: Context) -> Decomposition | None:
        return _BY_NAME.get(op_name(node)) if lacks(node, context) else None


def _rows(table: Tensor, indices: Tensor) -> Tensor:
    return table.index_select(0, _axes.reshaped(indices, [indices.numel()])).reshape(*indices.shape, -1)


def _bags(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    mode: int,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None = None,
) -> list[Tensor]:
    count, length = len(offsets) - include_last_offset, len(indices)
    rows, size = _rows(table, indices), length // count
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.reshape(-1, 1)
    is_fixed = decompositions.is_constant(offsets) and padding_idx in (None, -1)
    if is_fixed and size and [*offsets.tolist(), length][: count + 1] == list(range(0, length + 1, size)):
        reduce: Any = (torch.sum, torch.mean, torch.amax)[mode]
        return [reduce(rows.reshape(count, size, -1), [1])]
    _axes.require_small(count, length)
    members = _members(offsets, count, length)
    if padding_idx not in (None, -1):
        members = members & (indices != padding_idx)
    shares = members.float() if is_fixed else _axes.as_numbers(members)
    if mode == _MAX:
        # With the table's least value as zero, a row that is not in the bag is never the greatest.
        least = float(table.min())
        above = (shares.reshape(count, length, 1) * (rows - least).reshape(1, length, -1)).amax([1])
        return [above + shares.amax([1], True) * least]
    if mode == _MEAN:
        shares = shares * _axes.row_sums(shares).clamp(min=1.0).reciprocal()
    if is_fixed:
        return [_axes.multiplied(rows, 0, shares)]
    return [torch.bmm(shares.reshape(1, count, length), rows.reshape(1, length, -1)).reshape(count, -1)]


def _members(offsets: Tensor, count: int, length: int) -> Tensor:
    """Tells for each bag which of the indices are in it."""
    if len(offsets) == count:
        offsets = torch.cat([offsets, torch.tensor([length], dtype=offsets.dtype)])
    bounds, positions = offsets.reshape(-1, 1), torch.arange(length, dtype=offsets.dtype).view(1, -1)
    return (positions >= _axes.sliced(bounds, 0, 0, count)) & (positions < _axes.sliced(bounds, 0, 1, count + 1))


_BY_NAME: dict[str, Decomposition] = {"embedding": _rows, "embedding_bag": _bags}
