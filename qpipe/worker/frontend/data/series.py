"""Samples on disk, so that memory does not grow with their number."""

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


class Series:
    """A sequence of tuples of tensors, with one raw file for each place in the tuple."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        count, self._columns, cues = json.loads((folder / "index.json").read_bytes())
        self._cues: dict[int, int] = dict(cues)
        self._rows: Sequence[int] = range(count)
        self._places: Sequence[int] = range(len(self._columns))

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

    def stacked(self, count: int) -> list[Tensor]:
        return [torch.stack(column) for column in zip(*self.first(count), strict=True)]

    def _read(self, row: int, place: int) -> Tensor:
        dtype, shape = self._columns[place]
        size = math.prod(shape)
        array = np.fromfile(self.folder / f"{place}.bin", dtype, size, offset=row * size * np.dtype(dtype).itemsize)
        return torch.from_numpy(array).reshape(shape)


class _Writer(ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        folder.mkdir()
        self._folder, self.count = folder, 0
        self._columns: list[tuple[str, tuple[int, ...]]] = []
        self._cues: list[tuple[int, int]] = []
        self.callback(lambda: (folder / "index.json").write_text(json.dumps([self.count, self._columns, self._cues])))

    def add(self, sample: Sequence[Tensor]) -> None:
        arrays = [tensor.detach().numpy() for tensor in sample]
        columns = [(array.dtype.name, array.shape) for array in arrays]
        if not self.count:
            self._columns = columns
            self._files = [
                self.enter_context((self._folder / f"{place}.bin").open("wb")) for place in range(len(arrays))
            ]
        if columns != self._columns:
            raise ValueError(f"sample {self.count} has {columns} where the first had {self._columns}")
        for file, array in zip(self._files, arrays, strict=True):
            file.write(array.tobytes())
        if cue := eager.cue_of(sample):
            self._cues.append((self.count, cue))
        self.count += 1
