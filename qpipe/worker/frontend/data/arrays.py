"""Reads samples from .npz, .npy and .pt files, and from the objects that Python code gives."""

import math
import pickle
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
import torch

from qpipe import limits
from qpipe.errors import UsageError, listing
from qpipe.worker.frontend.data.query import Query
from qpipe.worker.frontend.data.records import Array, Column, Record
from qpipe.worker.frontend.data.sequences import split

T = TypeVar("T")
SUFFIXES = (".npz", ".npy", ".pt", ".pth")


def _streamed(file: IO[bytes], where: str) -> Column:
    """Opens an .npy file, whose rows are then read as they are needed."""
    short_header = np.lib.format.read_magic(file) == (1, 0)  # type: ignore[no-untyped-call]
    read_header: Any = np.lib.format.read_array_header_1_0 if short_header else np.lib.format.read_array_header_2_0
    shape, column_major, dtype = read_header(file)
    if dtype.kind not in "biuf":
        raise UsageError(f"{where} holds {dtype} values, not numbers", hint="save plain numeric arrays")
    origin, row_bytes = file.tell(), math.prod(shape[1:]) * dtype.itemsize

    def values(offset: int, size: int) -> Array:
        limits.LOADED_BYTES.require(size, f"{where} has to be read in one piece of")
        file.seek(origin + offset)
        if len(raw := file.read(size)) < size:
            raise EOFError("it was cut short")
        return np.frombuffer(raw, dtype)

    def rows(start: int, stop: int) -> Array:
        return values(start * row_bytes, (stop - start) * row_bytes).reshape(stop - start, *shape[1:])

    if column_major or not shape:
        return Column.of(values(0, math.prod(shape) * dtype.itemsize).reshape(shape, order="F"), where)
    return Column(shape, rows, where)


class Archive(Mapping[str, Column]):
    """Reads the arrays of an .npz on demand, until `files` is closed."""

    def __init__(self, path: Path, files: ExitStack) -> None:
        self._zip, self._name, self._files = files.enter_context(zipfile.ZipFile(path)), path.name, files
        members = (x for x in self._zip.infolist() if x.filename.endswith(".npy"))
        self._members = {member.filename.removesuffix(".npy"): member for member in members}

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def __contains__(self, name: object) -> bool:
        return name in self._members

    def __getitem__(self, name: str) -> Column:
        member, where = self._members[name], f'"{name}" in {self._name}'
        limits.ARCHIVE_BYTES.require(member.file_size, f"{where} unpacks to")
        return _streamed(self._files.enter_context(self._zip.open(member)), where)


DAMAGED = (zipfile.BadZipFile, zlib.error, ValueError, EOFError, OSError, RuntimeError, pickle.UnpicklingError)


def read(path: Path, query: Query) -> Iterator[Record]:
    try:
        with ExitStack() as files:
            if path.suffix.lower() == ".npz":
                yield from split(*query.pick(Archive(path, files), path.name), query)
            elif path.suffix.lower() == ".npy":
                column = _streamed(files.enter_context(path.open("rb")), path.name)
                yield from split([_only(column, query, path.name)], None, query)
            else:
                limits.LOADED_BYTES.require(_unpacked_size(path), f"{path.name} unpacks to")
                found = torch.load(path, map_location="cpu", weights_only=True)
                for item in found if _are_batches(found, query) else [found]:
                    yield from from_object(item, query, path.name)
    except DAMAGED as error:
        cause = "it holds more than tensors" if "Weights only" in str(error) else str(error).partition("\n")[0]
        raise UsageError(f"{path.name} is not a readable {path.suffix} file: {cause}") from None


def _unpacked_size(path: Path) -> int:
    if not zipfile.is_zipfile(path):
        return path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())


def _only(array: T, query: Query, where: str) -> T:
    if len(query.ports) > 1:
        raise UsageError(f"{where} holds one array, and the model takes [{listing(x.name for x in query.ports)}]")
    if query.labels or query.wanted:
        raise UsageError(f"{where} holds one array, with no name and no labels", hint="remove `labels:` and `columns:`")
    return array


def _are_batches(found: Any, query: Query) -> bool:
    """Tells whether a file's pair is two batches for one input, rather than one batch with its labels."""
    if not isinstance(found, list | tuple) or len(found) != 2 or len(query.ports) > 1 or query.labels:
        return False
    first, second = found
    if not all(isinstance(x, torch.Tensor) for x in found) or first.shape[1:] != second.shape[1:]:
        return False
    if first.shape == second.shape:
        return isinstance(found, list) and first.dtype == second.dtype
    return bool(first.dim() > 1)


def from_object(found: Any, query: Query, where: str) -> Iterator[Record]:
    """Reads an array, a dict of arrays, a tuple of arrays with any labels last, or a list of such things."""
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
