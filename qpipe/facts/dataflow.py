"""Counts liveness and multiplications on a straight-line program, whichever type of graph it was read from."""

import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

Value = TypeVar("Value", bound=Hashable)
ProductKind = Literal["convolution", "transposed", "matrix"]


class Product(NamedTuple):
    """Describes a convolution or a matrix product by the shapes of its tensors."""

    kind: ProductKind
    source: Sequence[int]
    weight: Sequence[int]
    result: Sequence[int]
    channel_axis: int = -1

    @property
    def macs(self) -> int:
        if not (results := math.prod(self.result)):
            return 0
        if self.kind == "matrix":
            return results * self.source[-1]
        # Each weight is used once at each position: of the input if it is transposed, and else of the result.
        slid = self.source if self.kind == "transposed" else self.result
        return math.prod(self.weight) * math.prod(slid) // slid[self.channel_axis]


class Access(NamedTuple, Generic[Value]):
    reads: Collection[Value]
    writes: Collection[Value]


@dataclass(frozen=True)
class Dataflow(Generic[Value]):
    inputs: Collection[Value]
    operations: Sequence[Access[Value]]
    outputs: Collection[Value]

    def live_ranges(self) -> dict[Value, tuple[int, int]]:
        """Gives the first and the last operation that needs each value. Inputs start at -1, and outputs outlast all."""
        starts, ends = dict.fromkeys(self.inputs, -1), dict[Value, int]()
        for at, (reads, writes) in enumerate(self.operations):
            starts |= {value: at for value in writes if value not in starts}
            ends |= dict.fromkeys((*reads, *writes), at)
        ends |= dict.fromkeys(self.outputs, len(self.operations))
        return {value: (start, ends.get(value, start)) for value, start in starts.items()}

    def live_sets(self) -> list[set[Value]]:
        """Lists the values that are still needed before each operation, and after the last."""
        sets: list[set[Value]] = [set() for _ in range(len(self.operations) + 1)]
        for value, (start, end) in self.live_ranges().items():
            for live in sets[start + 1 : end + 1]:
                live.add(value)
        return sets
