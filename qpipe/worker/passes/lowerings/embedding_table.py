from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from qpipe.fixes import Context
from qpipe.worker.ir import decompositions
from qpipe.worker.ir.decompositions import Decomposition, Refused
from qpipe.worker.ir.origins import op_name
from qpipe.worker.passes.lowering import Lowering, lacks
from qpipe.worker.passes.lowerings import _axes


class EmbeddingTable(Lowering):
    """Stores an embedding's table quantized, and looks its rows up without converting them to float.

    The table is a quarter of its float size, and its range covers the rows that no calibration sample has.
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
    size = len(indices) // len(offsets)
    if (
        not decompositions.is_constant(offsets)
        or include_last_offset
        or offsets.tolist() != list(range(0, len(indices), size))
    ):
        raise Refused("its bags are not all of one size")
    if per_sample_weights is not None or padding_idx is not None:
        raise Refused("it weighs its rows, or leaves one out")
    reduce: Any = (torch.sum, torch.mean, torch.amax)[mode]
    return [reduce(_rows(table, indices).reshape(len(offsets), size, -1), [1])]


_BY_NAME: dict[str, Decomposition] = {"embedding": _rows, "embedding_bag": _bags}
