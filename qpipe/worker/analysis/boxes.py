"""Reads a detector's outputs as a set of boxes, and pairs the boxes of two such sets."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from qpipe.facts.model import DetectionTable

_SAME_OBJECT = 0.5
"""Boxes of one class that overlap by this much are one detection."""
_MARGIN = 0.01
"""Each box is widened by this share of the picture, so that the smallest still overlap after rounding."""


def rows_of(outputs: Sequence[Tensor], table: DetectionTable) -> Tensor:
    """Gives a row for each detection: the columns of all its outputs, and then the number of its picture."""
    shape = outputs[table.outputs[0]].shape[:-1]
    size = shape[-1]
    rows = torch.cat([outputs[at].double().reshape(shape.numel() // size, size, -1) for at in table.outputs], -1)
    is_there = rows.any(-1) if table.count is None else torch.arange(size) < outputs[table.count].reshape(-1, 1)
    numbers = torch.arange(len(rows)).double().view(-1, 1, 1).expand(-1, size, 1)
    return torch.cat([rows, numbers], -1)[is_there]


@dataclass(frozen=True)
class RowFormat:
    """Says what the columns are. A model does not, so this goes by their values."""

    box: slice
    has_corners: bool
    """Otherwise a box is its centre and its size."""
    margin: float
    score: int | None
    labels: list[int]

    @classmethod
    def of(cls, samples: Iterable[Tensor], width: int) -> Self:
        """The box is in the first `width` columns."""
        rows = torch.cat(each := list(samples))
        is_whole = (rows == rows.round()).all(0)
        is_sorted = torch.cat([x[:-1] >= x[1:] for x in each])[torch.cat([x[:-1, -1] == x[1:, -1] for x in each])].all(
            0
        )
        is_share = ((rows >= 0) & (rows <= 1)).all(0)
        likeness = (2 * is_sorted + is_share.int()) * ~is_whole
        columns = [at for at in range(rows.shape[1]) if likeness[at] and (at >= 4 or width - at > 4)]
        score = max(columns, key=lambda at: (likeness[at], at >= 4, -at), default=None)
        starts = (at for at in range(width - 3) if score is None or not at <= score < at + 4)
        box = slice(start := min(starts, key=lambda at: is_whole[at : at + 4].sum(), default=0), start + 4)
        corners = rows[:, box]
        has_corners = bool((corners[:, 2:] >= corners[:, :2]).all(1).double().mean() > 0.9)
        labels = [at for at in range(rows.shape[1]) if is_whole[at] and not start <= at < start + 4]
        return cls(box, has_corners, _MARGIN * float(corners.abs().max()) if len(rows) else 0, score, labels)

    def scores(self, rows: Tensor) -> Tensor:
        return torch.zeros(len(rows)).double() if self.score is None else rows[:, self.score]

    def overlaps(self, left: Tensor, right: Tensor) -> Tensor:
        """Gives the intersection over the union of each pair of boxes."""
        (low, high), (other_low, other_high) = self._corners(left[:, None]), self._corners(right[None])
        shared = (high.minimum(other_high) - low.maximum(other_low)).clamp(min=0).prod(-1)
        return (shared / ((high - low).prod(-1) + (other_high - other_low).prod(-1) - shared)).nan_to_num(1)

    def partners(self, expected: Tensor, actual: Tensor) -> Tensor:
        """Gives for each expected row the actual one that is the same detection, or -1. The closest pair first."""
        overlaps = self._overlaps_by_class(expected, actual)
        closeness = (overlaps - (self.scores(expected)[:, None] - self.scores(actual)).abs()).flatten()
        pairs = (overlaps.flatten() >= _SAME_OBJECT).nonzero()[:, 0]
        found: dict[int, int] = {}
        taken = set[int]()
        for pair in pairs[closeness[pairs].argsort(descending=True, stable=True)].tolist():
            row, partner = divmod(pair, len(actual))
            if row not in found and partner not in taken:
                found[row] = partner
                taken.add(partner)
        return torch.tensor([found.get(row, -1) for row in range(len(expected))], dtype=torch.int64)

    def crowding(self, rows: Tensor) -> float:
        """Gives the greatest overlap of two boxes of one class, which non-maximum suppression limits."""
        return float(self._overlaps_by_class(rows, rows).fill_diagonal_(0).max()) if len(rows) else 0

    def _overlaps_by_class(self, left: Tensor, right: Tensor) -> Tensor:
        return self.overlaps(left, right) * (left[:, None, self.labels] == right[None, :, self.labels]).all(-1)

    def described(self, row: Tensor) -> str:
        box = ", ".join(f"{x:.4g}" for x in row[self.box].tolist())
        label = f" of class {row[self.labels[0]]:.0f}" if len(self.labels) > 1 else ""
        return f"the box [{box}]{label}" + ("" if self.score is None else f" with the score {row[self.score]:.3g}")

    def _corners(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        first, second = rows[..., self.box].split(2, -1)
        ends = (first, second) if self.has_corners else (first - second / 2, first + second / 2)
        return torch.minimum(*ends) - self.margin, torch.maximum(*ends) + self.margin
