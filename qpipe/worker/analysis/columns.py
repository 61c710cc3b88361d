"""Groups the columns of an output that are judged together, and guesses what they hold."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from qpipe.facts.numerics import Part
from qpipe.worker.analysis import scoring

Kind = Literal["quantities", "features", "scores"]
"""Each quantity has to vary by itself. A faint feature means little, and scores count only against each other."""

_FEW_COLUMNS = 32
"""Up to this many columns may be separate quantities, and more are features."""
_UNLIKE = 100
"""Columns are of unlike size from this ratio of variances on."""
_DEAD = 1e-8
"""Among many columns, one with less than this share of the largest variance is ignored."""
_FEWEST_SCORES = 3
_BALANCED = 0.1
"""The means of class scores reach at least this much as far to one side of zero as to the other."""


@dataclass(frozen=True)
class Columns:
    """Holds the slices along one axis that can be judged. A group is a tensor of indices into them."""

    axis: int
    rank: int
    size: int
    are_rectified: bool
    indices: Tensor
    means: Tensor
    signals: Tensor
    """This holds each column's variance, or its square if it is constant."""
    noises: Tensor

    def groups(self) -> Iterator[tuple[Tensor, Kind]]:
        """Yields each column by itself or, if there are many, groups of like size. Class scores are one group."""
        groups = [(group, self._kind(group)) for group in self._by_size()]
        if scores := [group for group, kind in groups if kind == "scores"]:
            yield torch.cat(scores), "scores"
        yield from ((group, kind) for group, kind in groups if kind != "scores")

    def _by_size(self) -> list[Tensor]:
        if self.size <= _FEW_COLUMNS:
            return list(torch.arange(len(self.indices))[:, None])
        signals, order = self.signals.sort()
        gaps = (signals[1:] > _UNLIKE * signals[:-1]).nonzero().flatten() + 1
        return [group for group in order.tensor_split(gaps) if self.signals[group].max() > _DEAD * signals[-1]]

    def _kind(self, group: Tensor) -> Kind:
        below, above = -float(self.means.min()), float(self.means.max())
        is_like_the_largest = _UNLIKE * self.signals[group].max() >= self.signals.max()
        if len(self.means) >= _FEWEST_SCORES and min(below, above) >= _BALANCED * max(below, above):
            return "scores" if is_like_the_largest else "features"
        return "features" if self.are_rectified or (self.size > _FEW_COLUMNS and is_like_the_largest) else "quantities"

    def plain_db(self, group: Tensor) -> float:
        """Returns a group's SQNR with the offsets left in."""
        powers = self.means[group].square() + self.signals[group]
        return scoring.decibels(float(powers.sum()), float(self.noises[group].sum()))

    def part(self, group: Tensor) -> Part:
        """Returns a group's place in the output, and its SQNR with each column's own mean removed."""
        first, *others = indices = sorted(self.indices[group].tolist())
        slices = [":"] * self.rank
        if indices == list(range(first, first + len(indices))):
            slices[self.axis] = f"{first}:{others[-1] + 1}" if others else str(first)
        else:
            slices[self.axis] = f"[{', '.join(map(str, indices[:3]))}{', ...' if indices[3:] else ''}]"
        sqnr = scoring.decibels(float(self.signals[group].sum()), float(self.noises[group].sum()))
        return Part(where=f"[{', '.join(slices)}]", origin=None, sqnr_db=sqnr)
