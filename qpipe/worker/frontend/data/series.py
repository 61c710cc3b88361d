"""Samples on disk, so that memory does not grow with their number."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor


class Series:
    """A sequence of tuples of tensors, with one raw file for each place in the tuple."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._count, self._columns = json.loads((folder / "index.json").read_bytes())

    @classmethod
    def write(cls, folder: Path, samples: Iterable[Sequence[Tensor]]) -> Self:
        with cls.writer(folder) as writer:
            for sample in samples:
                writer.add(sample)
        return cls(folder)

    @staticmethod
    def writer(folder: Path) -> "_Writer":
        return _Writer(folder)

    def __len__(self) -> int:
        return int(self._count)

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        return tuple(column[0] for column in self._read(index, 1))

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        return self.first(len(self))

    def first(self, count: int) -> Iterator[tuple[Tensor, ...]]:
        return (self[index] for index in range(min(count, len(self))))

    def stacked(self, count: int) -> list[Tensor]:
        return self._read(0, min(count, len(self)))

    def _read(self, start: int, count: int) -> list[Tensor]:
        columns = []
        for place, (dtype, shape) in enumerate(self._columns):
            size = math.prod(shape)
            offset = start * size * np.dtype(dtype).itemsize
            array = np.fromfile(self.folder / f"{place}.bin", dtype, count * size, offset=offset)
            columns.append(torch.from_numpy(array).reshape(count, *shape))
        return columns


class _Writer(ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        folder.mkdir()
        self._folder, self._count = folder, 0
        self._columns: list[tuple[str, tuple[int, ...]]] = []
        self.callback(lambda: (folder / "index.json").write_text(json.dumps([self._count, self._columns])))

    def add(self, sample: Sequence[Tensor]) -> None:
        arrays = [tensor.detach().numpy() for tensor in sample]
        columns = [(array.dtype.name, array.shape) for array in arrays]
        if not self._count:
            self._columns = columns
            self._files = [
                self.enter_context((self._folder / f"{place}.bin").open("wb")) for place in range(len(arrays))
            ]
        if columns != self._columns:
            raise ValueError(f"sample {self._count} has {columns} where the first had {self._columns}")
        for file, array in zip(self._files, arrays, strict=True):
            file.write(array.tobytes())
        self._count += 1
