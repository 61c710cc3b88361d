"""Rounds one layer's weights so that its result changes least.

The weights are first refitted, so that the inputs which the layer really gets give the float result. They are then
rounded one input at a time, the liveliest first, and those that are still free make up for each error (Frantar et al.,
GPTQ, 2022). The bias takes what is left of the mean.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from qpipe.worker.ir import products
from qpipe.worker.quantize.recovery.moments import Moments
from qpipe.worker.quantize.weights import Weight, highest_code

_LEAST_DAMPING = 0.04
_FEW_WEIGHTS = 1 << 17
"""Up to so many weights, twice as many scales are tried."""
_STRIP = 64
"""So many inputs share one matrix product."""


@dataclass(frozen=True)
class Rounded:
    value: Tensor
    """This is the weight, in whole steps."""
    steps: Tensor
    bias_change: Tensor

    @property
    def codes(self) -> Tensor:
        return (self.value / self.steps).round().to(torch.int8)


@dataclass(frozen=True)
class _Block:
    """Holds some of a layer's inputs, in the order of rounding. Weights are `[groups, inputs, outputs]` here."""

    order: Tensor
    wanted: Tensor
    is_live: Tensor
    feedback: Tensor
    """Row `k` has how much of each earlier error input `k` can make up for."""
    cost: Tensor
    """A squared error at each input costs this, once all later ones have made up for it."""


class Fit:
    """Holds one layer's problem, ready to be solved for any number of bits."""

    def __init__(self, weight: Weight, moments: Moments) -> None:
        self.weight, self.moments, self._call = weight, moments, weight.calls[0]
        self._matrices = products.as_matrices(self._call, weight.value)
        # Zeros stay, since they compress, and since a channel that is all zeros is removed later.
        self._is_live = products.as_matrices(self._call, weight.value.abs() > weight.steps(8) / 2)
        self._blocks = [self._block(index) for index in range(len(moments.blocks))]

    def _block(self, index: int) -> _Block:
        (covariance, with_errors), columns = self.moments.covariances(index), self.moments.blocks[index]
        order = covariance.diagonal(dim1=1, dim2=2).argsort(dim=1, stable=True)[:, :, None]
        damped = _in_order(_damped(covariance, self.moments.count), order)
        damped = damped.gather(2, order.mT.expand_as(damped))
        factor = torch.linalg.cholesky(damped)
        # Each block sees the whole error, so it takes only its share.
        refit = torch.cholesky_solve(_in_order(with_errors, order), factor) / len(self.moments.blocks)
        order, factor, refit = order.flip(1), factor.flip(1, 2).float(), refit.flip(1).float()
        wanted, is_live = (_in_order(x[:, :, columns].mT, order) for x in (self._matrices, self._is_live))
        diagonal = factor.diagonal(dim1=1, dim2=2)[:, :, None]
        return _Block(order, wanted + refit, is_live, (factor.mT / diagonal).contiguous(), diagonal.square())

    def rounded(self, bits: int) -> Rounded:
        """Each scale is the best of some shares of the one that clips nothing."""
        value, full = self.weight.value, self.weight.steps(bits)
        steps = torch.stack([full * share for share in _shares(bits, value.numel())])
        by_row = torch.cat([self._by_row(candidate) for candidate in steps], 2)
        results = [_rounded(block, by_row, highest_code(bits)) for block in self._blocks]
        candidates = torch.cat([matrices for matrices, _ in results], 1).chunk(len(steps), 2)
        losses = torch.stack([loss for _, loss in results]).sum(0).chunk(len(steps), 2)
        best = torch.stack([self._by_scale(loss, full) for loss in losses]).argmin(0, keepdim=True)
        chosen = torch.stack(candidates).take_along_dim(self._by_row(best[0])[None], 0)[0].mT
        x, e = self.moments.means()
        bias_change = (e + (self._matrices - chosen).double() @ x).flatten().float()
        return Rounded(products.as_weight(self._call, chosen, value), steps.take_along_dim(best, 0)[0], bias_change)

    def _by_row(self, by_scale: Tensor) -> Tensor:
        """Gives `[groups, 1, outputs]`."""
        return products.as_matrices(self._call, by_scale.expand_as(self.weight.value))[:, None, :, 0]

    def _by_scale(self, by_row: Tensor, like: Tensor) -> Tensor:
        """Sums over the outputs that share a scale."""
        owners = self._by_row(torch.arange(like.numel()).view_as(like))
        return torch.zeros(like.numel()).index_add(0, owners.flatten(), by_row.flatten()).view_as(like)


def nearest(weight: Weight, bits: int) -> Rounded:
    """Rounds without recovery."""
    steps, outputs = weight.steps(bits), products.as_matrices(weight.calls[0], weight.value).shape[:2].numel()
    return Rounded((weight.value / steps).round() * steps, steps, torch.zeros(outputs))


def _in_order(matrices: Tensor, order: Tensor) -> Tensor:
    """Puts the rows of each group in that group's order."""
    return matrices[torch.arange(len(matrices))[:, None], order[:, :, 0]]


def _shares(bits: int, weights: int) -> list[float]:
    """Eight bits gain little from clipping, and finer steps compress worse. A few weights may fit a coarser step."""
    if bits == 8:
        return [1]
    least = 50 if bits > 3 else 30
    percents = range(least, 121, 5) if weights <= _FEW_WEIGHTS else range(least, 101, 10)
    return [percent / 100 for percent in percents]


def _damped(covariance: Tensor, count: int) -> Tensor:
    """Few samples show correlations that are not there. The shrinkage is Chen et al.'s (OAS, 2010)."""
    size = covariance.shape[1]
    trace, squares = covariance.diagonal(dim1=1, dim2=2).sum(1).clamp(min=0), covariance.square().sum((1, 2))
    shrinkage = (squares + trace**2) / ((count + 1) * (squares - trace**2 / size).clamp(min=1e-300))
    shrinkage = shrinkage.clamp(_LEAST_DAMPING, 1 - _LEAST_DAMPING)
    damping = shrinkage / (1 - shrinkage) * trace / size
    return covariance + damping.clamp(min=1e-20)[:, None, None] * torch.eye(size)


def _rounded(block: _Block, steps: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """Gives the block's weights in their own order, and each output's loss. Candidates lie side by side, as outputs."""
    copies = steps.shape[2] // block.wanted.shape[2]
    wanted = block.wanted.repeat(1, 1, copies) / steps
    limits = torch.where(block.is_live, limit, 0.0).repeat(1, 1, copies)
    lowest, aims, codes, errors = -limits, wanted.clone(), torch.empty_like(wanted), torch.empty_like(wanted)
    for start in range(0, wanted.shape[1], _STRIP):
        strip = slice(start, min(start + _STRIP, wanted.shape[1]))
        aims[:, strip] += block.feedback[:, strip, :start] @ errors[:, :start]
        rows = (x[:, strip].split(1, 1) for x in (aims, codes, errors, wanted, lowest, limits, block.feedback))
        for k, (aim, code, error, target, low, high, feedback) in enumerate(zip(*rows, strict=True), start):
            aim += feedback[:, :, start:k] @ errors[:, start:k]
            torch.clamp(aim.round(), low, high, out=code)
            torch.sub(target, code, out=error)
    loss = (block.cost * ((aims - codes) * steps).square()).sum(1, keepdim=True)
    return _in_order(codes * steps, block.order.argsort(1)), loss
