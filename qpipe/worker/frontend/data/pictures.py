"""Resizes, crops and normalises pictures to make samples of them."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image

from qpipe.errors import UsageError
from qpipe.facts import Port
from qpipe.spec.sections import Preprocess
from qpipe.text import with_folder
from qpipe.worker.frontend.data import picture_files
from qpipe.worker.frontend.data.records import Array, Record

T = TypeVar("T")
SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_FEWEST_LEVELS = 16
_MOST_CROPPED = 16
"""A picture is resized whole only if that makes it at most this many times as large as its crop."""


def read(files: list[Path], classes: dict[Path, int], ports: list[Port], preprocess: Preprocess) -> Iterator[Record]:
    shape = ports[0].shape
    if len(ports) != 1 or len(shape) != 4 or not {shape[1], shape[3]} & {1, 3}:
        takes = ", ".join(str(port.shape) for port in ports)
        fits = "[N, 1 or 3, height, width] or [N, height, width, 1 or 3]"
        raise UsageError(f"pictures fit one input of shape {fits}, and the model takes {takes}")
    is_planar, preprocess = shape[1] in (1, 3), _for_port(preprocess, ports[0])
    channels, height, width = shape[1:] if is_planar else (shape[3], *shape[1:3])
    takes_bytes = ports[0].dtype == "uint8"

    def found() -> Iterator[tuple[Array, int | None]]:
        for file in files:
            for planes in picture_files.frames(file, channels):
                if takes_bytes:
                    _require_few_bits(planes, file)
                yield _tensor(planes, [channels, height, width], preprocess), classes.get(file)

    for batch in _batches(found(), shape[0]):
        values = np.stack([tensor for tensor, _ in batch])
        if takes_bytes:
            values = (values * 255).round().astype(np.uint8)
        labels = np.array([label for _, label in batch]).squeeze() if classes else None
        yield Record([values if is_planar else np.moveaxis(values, 1, -1)], labels)


def _batches(items: Iterator[T], size: int) -> Iterator[list[T]]:
    """Groups items into batches, and fills up the last one with the first items again."""
    batch = first = list(itertools.islice(items, size))
    while batch:
        yield [*batch, *itertools.islice(itertools.cycle(first), size - len(batch))]
        batch = list(itertools.islice(items, size))


def _require_few_bits(planes: list[Image.Image], file: Path) -> None:
    """Refuses a sensor's narrow band of counts, which rounding to 8 bits would wipe out. A photograph passes."""
    if planes[0].mode == "F":
        values = np.stack([np.asarray(plane) for plane in planes])
        levels = len(np.unique(values.round()))
        if levels < _FEWEST_LEVELS and len(np.unique(values)) > 2 * levels:
            message = f"{with_folder(file)} has more than 8 bits, and a uint8 input leaves it {levels} levels"
            raise UsageError(message, hint="convert it to 8 bits as the device will, or give the model a float input")


def _for_port(preprocess: Preprocess, port: Port) -> Preprocess:
    """Takes the mean and std from an input that takes pixels, and refuses settings that contradict them."""
    if not port.mean and port.dtype != "uint8":
        return preprocess
    own = {"mean": port.mean or [0.0], "std": port.std or [1.0]}
    for name, values in own.items():
        given = getattr(preprocess, name)
        is_same = 1 in (len(given), len(values)) or len(given) == len(values)
        if given != Preprocess.model_fields[name].default and not (is_same and np.allclose(given, values, atol=1e-4)):
            takes = f"interface gives it the {name} {values}" if port.mean else "it takes pixels as they are"
            message = f'pictures are read with the {name} {given} for "{port.name}", and {takes}'
            raise UsageError(message, hint=f"give `preprocess` the {name} {values}")
    return preprocess.model_copy(update=own)


def _tensor(planes: list[Image.Image], shape: list[int], preprocess: Preprocess) -> Array:
    channels, height, width = shape
    if preprocess.crop not in (None, (height, width)) and not preprocess.crop == height == width:
        raise UsageError(f"the crop is {preprocess.crop}, and the model takes {height} by {width}")
    size = _resized(planes[0], height, width, preprocess)
    if (size[0] < width or size[1] < height) and preprocess.fit != "contain":
        raise UsageError(
            f"resizing gives {size[1]} by {size[0]}, less than the {height} by {width} that the model takes"
        )
    if not {len(preprocess.mean), len(preprocess.std)} <= {1, channels}:
        raise UsageError(f"mean and std need one value, or one for each of the model's {channels} channels")
    mean, std = np.array(preprocess.mean, np.float32), np.array(preprocess.std, np.float32)
    pixels = np.full((height, width, channels), (mean * 255).round())
    (rows, into_rows), (columns, into_columns) = _centred(size[1], height), _centred(size[0], width)
    resample = Image.Resampling[preprocess.interpolation.upper()]
    pixels[into_rows, into_columns] = np.dstack([_crop(plane, size, rows, columns, resample) for plane in planes])
    return np.transpose((pixels / 255 - mean) / std, (2, 0, 1))


def _crop(plane: Image.Image, size: tuple[int, int], rows: slice, columns: slice, resample: Image.Resampling) -> Array:
    """Cuts out a part of the picture as it is after resizing to `size`."""
    if size[0] * size[1] <= _MOST_CROPPED * (rows.stop - rows.start) * (columns.stop - columns.start):
        part = np.asarray(plane.resize(size, resample))[rows, columns]
    else:  # resizing only the part rounds a little differently from torchvision, but a thin picture would be huge
        across, down = plane.width / size[0], plane.height / size[1]
        right, bottom = min(columns.stop * across, plane.width), min(rows.stop * down, plane.height)
        box = columns.start * across, rows.start * down, right, bottom
        part = np.asarray(plane.resize((columns.stop - columns.start, rows.stop - rows.start), resample, box))
    return part.clip(0, 255)


def _resized(picture: Image.Image, height: int, width: int, preprocess: Preprocess) -> tuple[int, int]:
    """Computes the picture's width and height before the crop."""
    if not isinstance(preprocess.resize, tuple):
        covering = max(width / picture.width, height / picture.height)
        factor = preprocess.resize / min(picture.size) if preprocess.resize else covering
        return int(picture.width * factor + 1e-6), int(picture.height * factor + 1e-6)
    if preprocess.fit == "stretch":
        return preprocess.resize[::-1]
    ratios = picture.height / preprocess.resize[0], picture.width / preprocess.resize[1]
    ratio = min(ratios) if preprocess.fit == "cover" else max(ratios)
    return max(1, round(picture.width / ratio)), max(1, round(picture.height / ratio))


def _centred(have: int, wanted: int) -> tuple[slice, slice]:
    """Gives, along one axis, the part of the picture that is kept and the place where it goes."""
    if have >= wanted:
        return slice(start := round((have - wanted) / 2), start + wanted), slice(None)
    return slice(0, have), slice(start := (wanted - have) // 2, start + have)
