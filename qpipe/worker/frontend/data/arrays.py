"""Samples in .npz, .npy and .pt files, and in what Python code gives."""

import math
import pickle
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
import torch

from qpipe.errors import UsageError, listing
from qpipe.worker.frontend.data.query import Query
from qpipe.worker.frontend.data.records import Array, Column, Record
from qpipe.worker.frontend.data.sequences import split

T = TypeVar("T")
SUFFIXES = (".npz", ".npy", ".pt", ".pth")


def _streamed(open_file: Callable[[], IO[bytes]], where: str) -> Column:
    """An .npy whose rows are read as they are needed."""
    file = open_file()
    short_header = np.lib.format.read_magic(file) == (1, 0)  # type: ignore[no-untyped-call]
    read_header: Any = np.lib.format.read_array_header_1_0 if short_header else np.lib.format.read_array_header_2_0
    shape, column_major, dtype = read_header(file)
    if dtype.kind not in "biuf":
        file.close()
        raise UsageError(f"{where} holds {dtype} values, not numbers", hint="save plain numeric arrays")
    if column_major or not shape:
        with file, open_file() as whole:
            return Column.of(np.load(whole), where)

    def rows() -> Iterator[Array]:
        with file:
            for _ in range(shape[0]):
                yield np.frombuffer(file.read(math.prod(shape[1:]) * dtype.itemsize), dtype).reshape(shape[1:])

    return Column(shape, rows(), where)


class Archive(Mapping[str, Column]):
    """An .npz. Arrays that nobody asks for are never looked at."""

    def __init__(self, path: Path) -> None:
        self._zip, self._name = zipfile.ZipFile(path), path.name

    def __iter__(self) -> Iterator[str]:
        return (name.removesuffix(".npy") for name in self._zip.namelist() if name.endswith(".npy"))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, name: object) -> bool:
        return name in list(self)

    def __getitem__(self, name: str) -> Column:
        return _streamed(lambda: self._zip.open(f"{name}.npy"), f'"{name}" in {self._name}')


DAMAGED = (zipfile.BadZipFile, zlib.error, ValueError, EOFError, OSError, RuntimeError, pickle.UnpicklingError)


def read(path: Path, query: Query) -> Iterator[Record]:
    try:
        if path.suffix.lower() == ".npz":
            yield from split(*query.pick(Archive(path), path.name), query)
        elif path.suffix.lower() == ".npy":
            column = _streamed(lambda: path.open("rb"), path.name)
            yield from split([_only(column, query, path.name)], None, query)
        else:
            found = torch.load(path, map_location="cpu", weights_only=True)
            for item in found if _are_batches(found, query) else [found]:
                yield from from_object(item, query, path.name)
    except DAMAGED as error:
        cause = "it holds more than tensors" if "Weights only" in str(error) else str(error).partition("\n")[0]
        raise UsageError(f"{path.name} is not a readable {path.suffix} file: {cause}") from None


def _only(array: T, query: Query, where: str) -> T:
    if len(query.ports) > 1:
        raise UsageError(f"{where} holds one array, and the model takes [{listing(x.name for x in query.ports)}]")
    if query.labels or query.wanted:
        raise UsageError(f"{where} holds one array, with no name and no labels", hint="remove `labels:` and `columns:`")
    return array


def _are_batches(found: Any, query: Query) -> bool:
    """Whether a file's pair is two batches for one input, and not one batch with its labels."""
    if not isinstance(found, list | tuple) or len(found) != 2 or len(query.ports) > 1 or query.labels:
        return False
    first, second = found
    if not all(isinstance(x, torch.Tensor) for x in found) or first.shape[1:] != second.shape[1:]:
        return False
    if first.shape == second.shape:
        return isinstance(found, list) and first.dtype == second.dtype
    return bool(first.dim() > 1)


def from_object(found: Any, query: Query, where: str) -> Iterator[Record]:
    """An array, a dict of them, a tuple of them with any labels last, or a list of such things."""
    ports = query.ports
    if isinstance(found, Mapping):
        inputs, label = query.pick(found, where)
    elif not isinstance(found, list | tuple):
        inputs, label = [_only(found, query, where)], None
    elif len(found) == 2 and isinstance(found[0], list | tuple) and not isinstance(found[1], list | tuple):
        yield from from_object((*found[0], found[1]), query, where)  # ((inputs...), label)
        return
    elif len(found) - len(ports) in (0, 1) and not any(isinstance(item, list | tuple | Mapping) for item in found):
        if query.labels and len(found) == len(ports):
            raise UsageError(f"{where} gives no label after the inputs", hint="remove `labels:`, or add them")
        inputs, label = list(found[: len(ports)]), found[-1] if query.labels else None
    else:
        for item in found:
            yield from from_object(item, query, where)
        return
    columns = [Column.of(item, where) for item in inputs]
    yield from split(columns, None if label is None else Column.of(label, where), query)
