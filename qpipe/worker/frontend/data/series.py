"""Samples on disk, so that memory does not grow with their number."""

import bisect
import copy
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from qpipe.worker.ir import eager

_Run = tuple[int, int, list[int]]
"""Tensors of one shape that follow each other in a file: the first one's row and offset, and that shape."""


class Series:
    """A sequence of tuples of tensors, with one raw file for each place in the tuple."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        count, self._dtypes, self._runs, cues = json.loads((folder / "index.json").read_bytes())
        self._cues: dict[int, int] = dict(cues)
        self._rows: Sequence[int] = range(count)
        self._places: Sequence[int] = range(len(self._dtypes))

    @classmethod
    def write(cls, folder: Path, samples: Iterable[Sequence[Tensor]]) -> Self:
        with cls.writer(folder) as writer:
            for sample in samples:
                writer.add(sample)
        return cls(folder)

    @staticmethod
    def writer(folder: Path) -> "_Writer":
        return _Writer(folder)

    def select(self, rows: Iterable[int] | None = None, places: Iterable[int] | None = None) -> Self:
        """Some of the samples, and some places in them."""
        part = copy.copy(self)
        if rows is not None:
            part._rows = [self._rows[row] for row in rows]
        if places is not None:
            part._places = [self._places[place] for place in places]
        return part

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> eager.Sample:
        return eager.cued((self._read(self._rows[index], place) for place in self._places), self.cue(index))

    def __iter__(self) -> Iterator[eager.Sample]:
        return self.first(len(self))

    def cue(self, index: int) -> int:
        return self._cues.get(self._rows[index], 0)

    def first(self, count: int) -> Iterator[eager.Sample]:
        return (self[index] for index in range(min(count, len(self))))

    def varies(self, place: int) -> bool:
        """Whether the tensors in that place differ in shape."""
        return len(self._runs[self._places[place]]) > 1

    def stacked(self, count: int) -> list[Tensor]:
        """Smaller tensors are filled up with zeros, to the largest of them."""
        return list(map(_stacked, zip(*self.first(count), strict=True)))

    def _read(self, row: int, place: int) -> Tensor:
        runs, dtype = self._runs[place], np.dtype(self._dtypes[place])
        first, offset, shape = runs[bisect.bisect_right(runs, row, key=lambda run: run[0]) - 1]
        size = math.prod(shape)
        array = np.fromfile(
            self.folder / f"{place}.bin", dtype, size, offset=offset + (row - first) * size * dtype.itemsize
        )
        return torch.from_numpy(array).reshape(shape)


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    whole = tensors[0].new_zeros([len(tensors), *map(max, zip(*(x.shape for x in tensors), strict=True))])
    for index, tensor in enumerate(tensors):
        whole[index][tuple(slice(size) for size in tensor.shape)] = tensor
    return whole


class _Writer(ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        folder.mkdir()
        self._folder, self.count = folder, 0
        self._kinds: list[tuple[str, int]] = []
        self._runs: list[list[_Run]] = []
        self._cues: list[tuple[int, int]] = []
        self.callback(self._write_index)

    def add(self, sample: Sequence[Tensor]) -> None:
        arrays = [tensor.detach().numpy() for tensor in sample]
        kinds = [(array.dtype.name, array.ndim) for array in arrays]
        if not self.count:
            self._kinds, self._runs = kinds, [[] for _ in arrays]
            self._files = [
                self.enter_context((self._folder / f"{place}.bin").open("wb")) for place in range(len(arrays))
            ]
        if kinds != self._kinds:
            raise ValueError(f"sample {self.count} has the types and ranks {kinds} where the first had {self._kinds}")
        for file, runs, array in zip(self._files, self._runs, arrays, strict=True):
            if not runs or runs[-1][2] != list(array.shape):
                runs.append((self.count, file.tell(), list(array.shape)))
            file.write(array.tobytes())
        if cue := eager.cue_of(sample):
            self._cues.append((self.count, cue))
        self.count += 1

    def _write_index(self) -> None:
        index = [self.count, [dtype for dtype, _ in self._kinds], self._runs, self._cues]
        (self._folder / "index.json").write_text(json.dumps(index))
