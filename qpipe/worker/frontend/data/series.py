"""Keeps samples on disk, so that memory does not grow with their number."""

import bisect
import copy
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from qpipe.worker.ir import eager

_INDEX, _TENSORS = "index.json", "tensors.bin"

_Run = tuple[int, int, list[list[int]], list[int]]
"""A run describes consecutive samples with the same shapes. It has the first one's row, its offset in the file, the
shapes, and the offset of each tensor within a sample, followed by the sample's size."""


class _Writer(ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        folder.mkdir()
        self._folder, self.count = folder, 0
        self._file = self.enter_context((folder / _TENSORS).open("wb"))
        self._kinds: list[tuple[np.dtype[np.generic], int]] = []
        self._runs: list[_Run] = []
        self._events: list[tuple[int, int]] = []
        self.callback(self._write_index)

    def add(self, sample: Sequence[Tensor]) -> None:
        arrays = [tensor.detach().numpy() for tensor in sample]
        kinds, shapes = [(array.dtype, array.ndim) for array in arrays], [list(array.shape) for array in arrays]
        if not self.count:
            self._kinds = kinds
        if kinds != self._kinds:
            raise ValueError(f"sample {self.count} has the types and ranks {kinds} where the first had {self._kinds}")
        if not self._runs or self._runs[-1][2] != shapes:
            offsets = np.cumsum([0, *(array.nbytes for array in arrays)]).tolist()
            self._runs.append((self.count, self._file.tell(), shapes, offsets))
        self._file.writelines(array.tobytes() for array in arrays)
        if event := eager.event_of(sample):
            self._events.append((self.count, event))
        self.count += 1

    def _write_index(self) -> None:
        index = [self.count, [dtype.name for dtype, _ in self._kinds], self._runs, self._events]
        (self._folder / _INDEX).write_text(json.dumps(index))


class Series:
    """Stores a sequence of tuples of tensors in one raw file, and reads only the rows and places that are selected."""

    writer = _Writer

    def __init__(self, folder: Path) -> None:
        self.folder, self._file = folder, folder / _TENSORS
        count, self._dtypes, self._runs, events = json.loads((folder / _INDEX).read_bytes())
        self._events: dict[int, int] = dict(events)
        self._rows: Sequence[int] = range(count)
        self._places: Sequence[int] = range(len(self._dtypes))

    @classmethod
    def write(cls, folder: Path, samples: Iterable[Sequence[Tensor]]) -> Self:
        with cls.writer(folder) as writer:
            for sample in samples:
                writer.add(sample)
        return cls(folder)

    def select(self, rows: Iterable[int] | None = None, places: Iterable[int] | None = None) -> Self:
        """Makes a view of some of the samples, and of some places in them."""
        part = copy.copy(self)
        if rows is not None:
            part._rows = [self._rows[row] for row in rows]
        if places is not None:
            part._places = [self._places[place] for place in places]
        return part

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> eager.Sample:
        row = self._rows[index]
        first, start, shapes, offsets = self._runs[bisect.bisect_right(self._runs, row, key=lambda run: run[0]) - 1]
        arrays = [np.empty(shapes[place], self._dtypes[place]) for place in self._places]
        with self._file.open("rb", buffering=0) as file:
            for place, array in zip(self._places, arrays, strict=True):
                file.seek(start + (row - first) * offsets[-1] + offsets[place])
                if file.readinto(array.data) != array.nbytes:
                    raise EOFError(f"{self._file} ends before sample {row} does")
        return eager.with_event(map(torch.from_numpy, arrays), self.event(index))

    def __iter__(self) -> Iterator[eager.Sample]:
        return self.first(len(self))

    def event(self, index: int) -> int:
        return self._events.get(self._rows[index], 0)

    def first(self, count: int) -> Iterator[eager.Sample]:
        return (self[index] for index in range(min(count, len(self))))

    def varies(self, place: int) -> bool:
        """Tells whether the tensors in that place differ in shape."""
        return len({tuple(shapes[self._places[place]]) for _, _, shapes, _ in self._runs}) > 1

    def stacked(self, count: int) -> list[Tensor]:
        """Stacks the first samples. Smaller tensors are padded with zeros to the size of the largest."""
        return list(map(_stacked, zip(*self.first(count), strict=True)))


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    shapes = {tensor.shape for tensor in tensors}
    if len(shapes) == 1:
        return torch.stack(list(tensors))
    whole = tensors[0].new_zeros([len(tensors), *map(max, zip(*shapes, strict=True))])
    for index, tensor in enumerate(tensors):
        whole[index][tuple(slice(size) for size in tensor.shape)] = tensor
    return whole
