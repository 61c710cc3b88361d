"""Works out which rows of each tensor a run of layers needs for one band of its result."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class RowWindow(NamedTuple):
    """Describes how a layer's window slides down its input."""

    stride: int = 1
    span: int = 1
    above: int = 0
    """So many rows of padding lie above the input."""

    def reach(self, rows: range) -> range:
        """Gives the rows of the input that some rows of the result need, padding included."""
        return range(rows.start * self.stride - self.above, (rows.stop - 1) * self.stride + self.span - self.above)


class TiledLayer(NamedTuple, Generic[T]):
    window: RowWindow
    operands: Sequence[T]
    height: int
    """Its operands have so many rows."""

    def reads(self, rows: range) -> range:
        reach = self.window.reach(rows)
        return range(max(reach.start, 0), min(reach.stop, self.height))


def bands(height: int, count: int) -> Iterator[range]:
    return itertools.starmap(range, itertools.pairwise(math.ceil(height * at / count) for at in range(count + 1)))


def needed(run: Mapping[T, TiledLayer[T]], band: range) -> dict[T, range]:
    """Gives the rows of each tensor that a band needs. `run` has each layer under its result, in running order."""
    rows = {list(run)[-1]: band}
    for result, layer in reversed(list(run.items())):
        for operand in layer.operands:
            reads = layer.reads(rows[result])
            earlier = rows.get(operand, reads)
            rows[operand] = range(min(earlier.start, reads.start), max(earlier.stop, reads.stop))
    return rows
