"""Sums the statistics of a layer's inputs, in memory that does not grow with the number of samples."""

import math

import torch
from torch import Tensor

_BATCH = 1024
_WIDEST = 1536
"""A layer with more inputs is taken in blocks of them, as if those were independent."""


class Moments:
    """Sums over patches `x`, and over the errors `e` that the float weights make on them."""

    def __init__(self, matrices: Tensor, *, centred: bool) -> None:
        groups, outputs, inputs = matrices.shape
        width = math.ceil(inputs / math.ceil(inputs / _WIDEST))
        self.blocks = [slice(start, min(start + width, inputs)) for start in range(0, inputs, width)]
        self.count, self._centred = 0, centred
        self._x, self._e = torch.zeros(groups, inputs, 1).double(), torch.zeros(groups, outputs, 1).double()
        self._xx = [torch.zeros(groups, at.stop - at.start, at.stop - at.start).double() for at in self.blocks]
        self._xe = torch.zeros(groups, inputs, outputs).double()
        self._origin = torch.zeros(groups, inputs, 1)
        """Sums are taken around it, or rounding would leave a constant input with a negative variance."""
        self._pending: list[tuple[Tensor, Tensor | None]] = []
        self._waiting = 0

    def add(self, x: Tensor, e: Tensor | None = None) -> None:
        """Takes `[groups, inputs, positions]` and `[groups, outputs, positions]`. `e` is given always or never."""
        if self._centred and not self.count:
            self._origin = x[:, :, :1].clone()
        self._pending.append((x - self._origin, e))
        self.count, self._waiting = self.count + x.shape[2], self._waiting + x.shape[2]
        if self._waiting >= _BATCH:
            self._sum()

    def _sum(self) -> None:
        if not self._pending:
            return
        x = torch.cat([x for x, _ in self._pending], 2)
        self._x += x.sum(2, keepdim=True)
        for block, total in zip(self.blocks, self._xx, strict=True):
            total += x[:, block] @ x[:, block].mT
        if errors := [e for _, e in self._pending if e is not None]:
            e = torch.cat(errors, 2)
            self._e += e.sum(2, keepdim=True)
            self._xe += x @ e.mT
        self._pending, self._waiting = [], 0

    def means(self) -> tuple[Tensor, Tensor]:
        """Gives the means of `x` and of `e`. They count as zero for a layer that has no bias to take them."""
        self._sum()
        if not self._centred:
            return torch.zeros_like(self._x), torch.zeros_like(self._e)
        return self._origin + self._x / self.count, self._e / self.count

    def covariances(self, index: int) -> tuple[Tensor, Tensor]:
        """Gives one block's covariance of `x` with itself, and with `e`."""
        (x, e), block = self.means(), self.blocks[index]
        x = (x - self._origin)[:, block]
        return self._xx[index] / self.count - x @ x.mT, self._xe[:, block] / self.count - x @ e.mT

    @property
    def are_finite(self) -> bool:
        self._sum()
        return all(bool(total.isfinite().all()) for total in (*self._xx, self._xe))
