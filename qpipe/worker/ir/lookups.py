"""Defines an operator that looks each code's result up. It stays in a graph only until a backend makes it a table."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qpipe.worker.ir import custom


@custom.operator(like=lambda x, *_: torch.empty_like(x))
def lookup(x: Tensor, scale: float, least: int, results: Sequence[float]) -> Tensor:
    """The first result is for `least` steps of `scale`, and each of the others for one step more."""
    places = ((x / scale).round() - least).clamp(0, len(results) - 1)
    return torch.tensor(results, dtype=x.dtype)[places.long()]
