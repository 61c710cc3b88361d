"""Describes a tensor with room for more rows than it has, and writes the calls that work on one."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from qpipe.worker.ir import graphs
from qpipe.worker.ir.rewrite import Builder


@dataclass(frozen=True, eq=False)
class MaskedRows:
    valid: Node
    """This mask tells which rows are there."""
    is_packed: bool
    """They are the first ones."""

    @property
    def size(self) -> int:
        return graphs.shape(self.valid)[0]


@dataclass(frozen=True)
class Padded:
    data: Node
    axis: int
    rows: MaskedRows
    among: MaskedRows | None = None
    """Its values are indices of these rows, and count the ones that are not there too."""
    is_in_range: bool = False
    """It is one row of indices, and even those that are not there are valid ones."""


@dataclass(frozen=True)
class Count:
    """Stands for a whole number that depends on the data."""

    value: Node
    least: float = 0
    greatest: float = math.inf
    rows: MaskedRows | None = None
    """It is the number of these."""


def varying_axes(value: object) -> list[int]:
    """Lists the axes whose sizes depend on the data. A number that does so counts as one."""
    sizes = value.shape if isinstance(value, Tensor) else [value]
    return [
        at
        for at, x in enumerate(sizes)
        if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool) and free_unbacked_symbols(x)
    ]


class Padder:
    build: Builder

    def __init__(self) -> None:
        self._masked: dict[object, MaskedRows] = {}
        self._packings: dict[tuple[MaskedRows, int], tuple[Node | None, MaskedRows]] = {}
        self._counts: dict[MaskedRows, Count] = {}

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self.build.traced(function, *arguments)

    def whole(self, x: Node, axis: int) -> Padded:
        valid = self.build.constant(torch.ones(graphs.shape(x)[axis], dtype=torch.bool))
        return Padded(x, axis, MaskedRows(valid, is_packed=True))

    def masked(self, rows: MaskedRows | None, mask: Node) -> MaskedRows:
        """Gives the same rows for the same mask, even if the model computes that twice."""
        if (key := (rows, mask.target, repr(mask.args), repr(mask.kwargs))) not in self._masked:
            valid = self.call(lambda x: (x if x.dtype == torch.bool else x != 0).flatten(), mask)
            self._masked[key] = MaskedRows(self.call(torch.logical_and, rows.valid, valid) if rows else valid, False)
        return self._masked[key]

    def first(self, count: Count, rows: MaskedRows) -> MaskedRows:
        """Keeps so many of some packed rows."""
        places = self.build.constant(torch.arange(rows.size, dtype=torch.int32))
        return MaskedRows(self.call(lambda valid, at, end: valid & (at < end), rows.valid, places, count.value), True)

    def count(self, rows: MaskedRows) -> Count:
        if rows not in self._counts:
            self._counts[rows] = Count(
                self.call(lambda x: x.int().sum(dtype=torch.int32), rows.valid), 0, rows.size, rows
            )
        return self._counts[rows]

    def combined(
        self, on_numbers: Callable[..., float], on_tensors: Callable[..., Tensor], *operands: Count | int
    ) -> Count:
        counts = [
            x if isinstance(x, Count) else Count(self.build.constant(torch.tensor(x).int()), x, x) for x in operands
        ]
        ends = [on_numbers(*pair) for pair in itertools.product(*((x.least, x.greatest) for x in counts))]
        return Count(self.call(on_tensors, *(x.value for x in counts)), min(ends), max(ends))

    def filled(self, x: Padded, other: Node | float) -> Node:
        """Puts something into the rows that are not there."""
        shape = [-1 if axis == x.axis else 1 for axis in range(len(graphs.shape(x.data)))]
        if not isinstance(other, Node):
            other = self.build.constant(torch.tensor(other, dtype=graphs.value(x.data).dtype))
        filled: Node = self.call(
            lambda valid, *choices: torch.where(valid.reshape(shape), *choices), x.rows.valid, x.data, other
        )
        return filled

    def packed(self, x: Padded, size: float | None = None) -> Padded:
        """Brings the rows to the front, and leaves room for `size` of them."""
        size = x.rows.size if size is None else int(size)
        if x.rows.is_packed and size == x.rows.size:
            return x
        if (x.rows, size) not in self._packings:
            self._packings[x.rows, size] = self._packing(x.rows, size)
        places, rows = self._packings[x.rows, size]
        data = (
            self.call(lambda y, at: y.index_select(x.axis, at), x.data, places)
            if places
            else self.call(lambda y: y.narrow(x.axis, 0, size), x.data)
        )
        return replace(x, data=data, rows=rows)

    def _packing(self, rows: MaskedRows, size: int) -> tuple[Node | None, MaskedRows]:
        if rows.is_packed and size < rows.size:
            return None, MaskedRows(self.call(lambda x: x[:size], rows.valid), True)
        found, spare = (
            min(size, rows.size),
            self.build.constant(torch.zeros(max(size - rows.size, 0), dtype=torch.int64)),
        )
        keys = self.build.constant(torch.arange(rows.size, 0.0, -1))
        places = self.call(lambda valid, x: torch.where(valid, x, -x).topk(found)[1], rows.valid, keys)
        valid = self.call(lambda x, at: x[at], rows.valid, places)
        if size > found:
            places, valid = self.call(
                lambda at, x, more: (torch.cat([at, more]), torch.cat([x, more.bool()])), places, valid, spare
            )
        return places, MaskedRows(valid, True)

    def renumbered(self, indices: Node, among: MaskedRows) -> Node:
        """Counts only the rows that are there, as the model does."""
        if among.is_packed:
            return indices
        places = self.build.constant(torch.arange(among.size))
        result: Node = self.call(
            lambda x, valid, at: (valid & (at < x.unsqueeze(-1))).sum(-1), indices, among.valid, places
        )
        return result

    def plain(self, x: Padded) -> Padded:
        return replace(x, data=self.renumbered(x.data, x.among), among=None, is_in_range=False) if x.among else x

    def aligned(self, values: Sequence[Any]) -> tuple[MaskedRows | None, list[Any]]:
        """Gives the padded ones among some values the same rows, and replaces each with its data."""
        padded = [x for x in values if isinstance(x, Padded)]
        size = None if len({x.rows for x in padded}) < 2 else min(x.rows.size for x in padded)
        same = {x: self.plain(x if size is None else self.packed(x, size)) for x in padded}
        rows = same[padded[0]].rows if padded else None
        return rows, [same[x].data if isinstance(x, Padded) else x for x in values]
