"""Which rows of each picture a run of layers needs for one band of its result."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class RowWindow(NamedTuple):
    """How a layer goes down its input."""

    stride: int = 1
    span: int = 1
    above: int = 0
    """The rows of padding."""

    def reach(self, rows: range) -> range:
        """The rows that it reads for these, padding included."""
        return range(rows.start * self.stride - self.above, (rows.stop - 1) * self.stride + self.span - self.above)


class TiledLayer(NamedTuple, Generic[T]):
    window: RowWindow
    operands: Sequence[T]
    height: int
    """Of its operands."""

    def reads(self, rows: range) -> range:
        reach = self.window.reach(rows)
        return range(max(reach.start, 0), min(reach.stop, self.height))


def bands(height: int, count: int) -> Iterator[range]:
    return itertools.starmap(range, itertools.pairwise(math.ceil(height * at / count) for at in range(count + 1)))


def needed(run: Mapping[T, TiledLayer[T]], band: range) -> dict[T, range]:
    """`run` has each layer under its result, in the order of running."""
    rows = {list(run)[-1]: band}
    for result, stage in reversed(list(run.items())):
        for operand in stage.operands:
            reads = stage.reads(rows[result])
            earlier = rows.get(operand, reads)
            rows[operand] = range(min(earlier.start, reads.start), max(earlier.stop, reads.stop))
    return rows
