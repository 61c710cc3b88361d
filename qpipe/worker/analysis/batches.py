"""Goes through any number of samples in bounded memory."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from qpipe.worker.frontend.data.series import Series

_ELEMENTS = 1 << 18


@contextmanager
def spooled(samples: Iterable[Sequence[Tensor]]) -> Iterator[Series]:
    """Stores the samples in a temporary folder, from which they can be read many times."""
    with tempfile.TemporaryDirectory() as folder:
        yield Series.write(Path(folder, "samples"), samples)


def of_output(output: int, *series: Series) -> Iterator[list[Tensor]]:
    """Yields one output of several runs on the same samples, a few samples at a time. Axis 0 counts the samples."""
    columns = ((x for (x,) in own.select(places=[output])) for own in series)
    for shape, rows in itertools.groupby(zip(*columns, strict=True), lambda row: row[0].shape):
        while batch := list(itertools.islice(rows, _ELEMENTS // max(shape.numel(), 1) + 1)):
            yield [torch.stack([_shaped(x, shape) for x in column]) for column in zip(*batch, strict=True)]


def _shaped(x: Tensor, shape: torch.Size) -> Tensor:
    """Reshapes a result, or returns all NaN if its size is wrong."""
    return x.reshape(shape) if x.numel() == shape.numel() else torch.full(shape, torch.nan)


class SliceMeans:
    """Averages some quantities over each slice of a tensor, along each of its axes. Sizes may vary."""

    def __init__(self) -> None:
        self._sums: dict[int, Tensor] = {}

    def add(self, quantities: Tensor) -> None:
        """Adds a batch of the shape `[quantities, samples, *shape]`."""
        for axis, size in enumerate(quantities.shape[2:]):
            sums = quantities.sum([other for other in range(1, quantities.dim()) if other != axis + 2])
            sums = torch.cat([sums, sums.new_full((1, size), quantities[0].numel() / max(size, 1))])
            known = self._sums.get(axis, sums[:, :0])
            longest = max(size, known.shape[1])
            first, second = (functional.pad(x, (0, longest - x.shape[1])) for x in (known, sums))
            self._sums[axis] = first + second

    def by_axis(self) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Yields each axis, its means as `[quantities, slices]`, and how many elements went into each slice's mean."""
        return ((axis, sums[:-1] / sums[-1].clamp(min=1), sums[-1]) for axis, sums in self._sums.items())
