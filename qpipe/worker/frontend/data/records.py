"""Fits what a reader found to the model's inputs, or says why it does not fit."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from qpipe.errors import UsageError
from qpipe.facts import Port

Array = NDArray[Any]
Chooser = Callable[[int], Iterable[int]]
"""Chooses which samples to read, given how many there are."""


@dataclass(frozen=True)
class Record:
    """Holds one sample, with an array for each input."""

    arrays: Sequence[Array]
    label: Array | None = None
    starts: bool = False
    """A sequence begins with this sample."""
    goes_on: bool = False
    """The sequence continues after this sample. A label for a whole sequence belongs to its last sample."""
    is_remnant: bool = False
    """The sample is the end of a file and mostly padding, so the file's label says little about it."""
    group: int = 0
    """The sample comes from the class folder with this number."""

    @property
    def class_key(self) -> Hashable:
        """Gives a key that is equal for samples that are known to be of one class."""
        return self.group, self.label.item() if self.label is not None and self.label.size == 1 else None

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    def labelled(self, label: Array) -> "Record":
        return self if self.goes_on or self.is_remnant else replace(self, label=label)


def as_array(value: Any, where: str) -> Array:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy()  # type: ignore[no-any-return]
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise UsageError(f"{where} holds {type(value).__name__} of {array.dtype}, not an array of numbers")
    return array


def rows_per_sample(shape: Sequence[int], port: Port, where: str) -> int | None:
    """Counts the items of the first axis that make one sample. Returns None if the whole array is one sample."""
    shape, wanted = list(shape), port.shape
    if shape and shape[1:] == wanted:
        return 1
    if shape and wanted and shape[1:] == wanted[1:]:
        if shape[0] % wanted[0]:
            message = f'{where} has {shape[0]} rows, which do not fill batches of {wanted[0]} for "{port.name}"'
            raise UsageError(message, hint=f"give an array of shape (N, {str(wanted)[1:-1]})")
        return wanted[0]

    def squeezed(sizes: Sequence[int]) -> list[int]:
        return [size for size in sizes if size != 1]

    if shape and squeezed(shape[1:]) == squeezed(wanted):
        return 1
    if squeezed(shape) == squeezed(wanted):
        return None
    hint = f"the first axis counts samples: give (N, {str(wanted)[1:-1]})"
    channels_last = [*wanted[2:], *wanted[1:2]]
    if len(wanted) > 2 and shape[-len(channels_last) :] == channels_last:
        layouts = "NHWC, and the model takes NCHW" if len(wanted) == 4 else "channels-last, and the model is not"
        hint = f"the data looks {layouts}: move the channels with np.moveaxis(x, -1, {1 - len(wanted)})"
    raise UsageError(f'{where} has shape {tuple(shape)}, and input "{port.name}" takes {tuple(wanted)}', hint=hint)


@dataclass(frozen=True)
class Column:
    """Reads an array along its first axis, since it may be too large to hold."""

    shape: tuple[int, ...]
    read: Callable[[int, int], Array]
    """Reads the rows from one position up to another. A scalar has one row."""
    where: str

    @classmethod
    def of(cls, value: Any, where: str) -> "Column":
        array = as_array(value, where)
        # A copy, since a generator may fill the same array again.
        return cls(array.shape, lambda start, stop: np.atleast_1d(array)[start:stop].copy(), where)

    @property
    def length(self) -> int:
        return self.shape[0] if self.shape else 1

    def part(self, index: int, count: int) -> Array:
        """Reads one of `count` equal parts."""
        rows = self.length // count
        return self.read(index * rows, (index + 1) * rows)

    def row(self, index: int) -> "Column":
        return Column.of(self.read(index, index + 1)[0], self.where)

    def piece(self, start: int, most: int) -> "Column":
        return Column.of(self.read(start, min(start + most, self.length)), self.where)


def require_same_length(columns: Sequence[Column], labels: Column | None, unit: str) -> None:
    first = columns[0]
    for other in (*columns, *filter(None, [labels])):
        if other.shape[:1] != first.shape[:1]:
            raise UsageError(f"{first.where} has {first.length} {unit}, and {other.where} has shape {other.shape}")


def _channels_first(column: Column, port: Port) -> Column:
    """Moves channels-last data to the model's order, if the port has a layout. The model's order wins a tie."""
    own = tuple(port.shape[1:])
    if not port.layout or column.shape[-len(own) :] == own or column.shape[-len(own) :] != (*own[1:], own[0]):
        return column
    if len(column.shape) == len(own):
        return Column.of(np.moveaxis(column.part(0, 1), -1, 0), column.where)
    shape = (*column.shape[: -len(own)], *own)
    return Column(shape, lambda start, stop: np.moveaxis(column.read(start, stop), -1, -len(own)), column.where)


def _too_many_rows(column: Column, port: Port) -> int | None:
    """Gives the most rows that one sample can have, if the first axis varies and the array has more."""
    is_first = any(x.axis == 0 for x in port.varies) and len(column.shape) == len(port.shape)
    return port.shape[0] if is_first and column.shape[0] > port.shape[0] else None


def _sized(columns: Sequence[Column], ports: list[Port]) -> list[Port]:
    """Gives the ports the data's sizes for the axes that vary. Axes are matched from the last."""
    fixed, known = [], dict[str, tuple[int, str]]()
    for column, port in zip(columns, ports, strict=True):
        shape = list(port.shape)
        for varying in port.varies:
            at = varying.axis + len(column.shape) - len(shape)
            size = shape[varying.axis] = column.shape[at] if at >= 0 else 1
            if not varying.min <= size <= varying.max:
                message = f'{column.where} has shape {column.shape}, so {varying.name} is {size}; "{port.name}" takes'
                raise UsageError(
                    f"{message} {varying.min} to {varying.max}", hint="cut the sample, or widen the bounds"
                )
            if (first := known.setdefault(varying.name, (size, column.where)))[0] != size:
                raise UsageError(f"{varying.name} is {size} in {column.where}, and {first[0]} in {first[1]}")
        fixed.append(port.model_copy(update={"shape": shape}) if port.varies else port)
    return fixed


def split(columns: Sequence[Column], labels: Column | None, ports: list[Port], choose: Chooser) -> Iterator[Record]:
    """Splits arrays into samples along their first axes."""
    columns, counts = list(map(_channels_first, columns, ports)), []
    if most := next(filter(None, map(_too_many_rows, columns, ports)), None):
        require_same_length(columns, labels, "rows")
        for index in choose(math.ceil(columns[0].length / most)):
            pieces = [column.piece(index * most, most) for column in columns]
            yield from split(pieces, labels and labels.piece(index * most, most), ports, range)
        return
    ports = _sized(columns, ports)
    for column, port in zip(columns, ports, strict=True):
        rows = 1 if column.shape[:1] == (0,) else rows_per_sample(column.shape, port, column.where)
        counts.append(column.shape[0] // rows if rows else 1)
    if len(set(counts)) > 1:
        sizes = ", ".join(f"{count} in {column.where}" for count, column in zip(counts, columns, strict=True))
        raise UsageError(f"the inputs have different numbers of samples: {sizes}")
    count = counts[0]
    if labels and count > 1 and labels.length not in (count, columns[0].length):
        raise UsageError(f"{labels.where} has {labels.length} labels for {count} samples")
    for index in choose(count):
        shaped = [column.part(index, count).reshape(port.shape) for column, port in zip(columns, ports, strict=True)]
        yield Record(shaped, labels.part(index, count).squeeze() if labels else None)


def decoded(array: Array, port: Port) -> Array:
    """Takes an array for codes, if it has the type of an input that came quantized."""
    if not port.scale or array.dtype != port.dtype:
        return array
    return (array.astype(np.float32) - np.float32(port.zero_point)) * np.float32(port.scale)


def normalised(array: Array, port: Port) -> Array:
    """Takes integers for pixels, if the input has a mean and std. The array has the model's order of axes."""
    if not (port.mean and port.std) or array.dtype.kind not in "iu":
        return array
    mean, std = (np.reshape(x, (-1, *[1] * (array.ndim - 2))) for x in (port.mean, port.std))
    return np.asarray((array / 255 - mean) / std)


def as_tensor(array: Array, port: Port) -> torch.Tensor:
    if array.dtype == port.dtype:
        return torch.from_numpy(array.copy())
    with np.errstate(all="ignore"):
        converted = np.array(array, dtype=port.dtype, order="C")
    if converted.dtype.kind != "f" and not np.array_equal(converted, array):
        raise UsageError(f'input "{port.name}" takes {port.dtype}, which cannot hold the data\'s {array.dtype} values')
    return torch.from_numpy(converted)
