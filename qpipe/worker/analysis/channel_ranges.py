"""Records how far each channel of some tensors reaches on the calibration samples."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.worker.ir import eager


@dataclass(frozen=True)
class ChannelRanges:
    """Each figure broadcasts over the tensor. Ranges hold zero, as quantization ranges do."""

    low: Tensor
    high: Tensor
    total: Tensor
    squares: Tensor
    count: int

    @classmethod
    def of(cls, x: Tensor, shape: Sequence[int]) -> Self:
        """Reduces a tensor to a shape that broadcasts over it."""
        x, axes = x[None], [0, *(at for at, size in enumerate([*[1] * (x.dim() - len(shape)), *shape], 1) if size == 1)]
        low, high = x.amin(axes).clamp(max=0), x.amax(axes).clamp(min=0)
        total, squares = (y.sum(axes).double().view(shape) for y in (x, x.square()))
        return cls(low.view(shape), high.view(shape), total, squares, x.numel() // low.numel())

    def __add__(self, other: Self) -> Self:
        ends = self.low.minimum(other.low), self.high.maximum(other.high)
        return type(self)(*ends, self.total + other.total, self.squares + other.squares, self.count + other.count)

    @property
    def peak(self) -> Tensor:
        return self.high.maximum(-self.low)

    @property
    def power(self) -> Tensor:
        return (self.squares / self.count).float()

    @property
    def deviation(self) -> Tensor:
        return (self.squares / self.count - (self.total / self.count) ** 2).clamp(min=0).sqrt().float()


Ranges = dict[Node, ChannelRanges]


def measure(
    module: GraphModule, shapes: Mapping[Node, Sequence[int]], samples: Iterable[eager.Sample], some: Container[int]
) -> tuple[Ranges, Ranges]:
    """Gives the ranges over all samples, and over some of them."""
    last, of_all, of_some = Ranges(), Ranges(), Ranges()

    def watch(node: Node) -> eager.Tap:
        def note(x: Tensor) -> Tensor:
            last[node] = ChannelRanges.of(x, shapes[node])
            return x

        return note

    for index, _ in enumerate(eager.run(eager.with_results_tapped(module, {x: watch(x) for x in shapes}), samples)):
        for ranges in (of_all, of_some) if index in some else (of_all,):
            ranges |= {node: ranges[node] + seen if node in ranges else seen for node, seen in last.items()}
    return of_all, of_some


def are_finite(ranges: Ranges) -> bool:
    return all(torch.isfinite(x.squares).all() for x in ranges.values())
