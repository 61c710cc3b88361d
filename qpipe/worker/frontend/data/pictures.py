"""Samples in a folder of pictures."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from qpipe.errors import UsageError
from qpipe.facts import Port
from qpipe.spec.sections import Preprocess
from qpipe.worker.frontend.data.records import Array, Record

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")


def read(files: list[Path], classes: dict[Path, int], ports: list[Port], steps: Preprocess) -> Iterator[Record]:
    shape = ports[0].shape
    if len(ports) != 1 or len(shape) != 4 or not {shape[1], shape[3]} & {1, 3}:
        takes = ", ".join(str(port.shape) for port in ports)
        fits = "[N, 1 or 3, height, width] or [N, height, width, 1 or 3]"
        raise UsageError(f"pictures fit one input of shape {fits}, and the model takes {takes}")
    is_planar, steps = shape[1] in (1, 3), _for_port(steps, ports[0])
    channels, height, width = shape[1:] if is_planar else (shape[3], *shape[1:3])
    for start in range(0, len(files) - shape[0] + 1, shape[0]):
        batch = files[start : start + shape[0]]
        values = np.stack([_tensor(_as_viewed(file, channels), [channels, height, width], steps) for file in batch])
        if ports[0].dtype == "uint8":
            values = (values * 255).round().astype(np.uint8)
        labels = np.array([classes[file] for file in batch]).squeeze() if classes else None
        yield Record([values if is_planar else np.moveaxis(values, 1, -1)], labels)


def _for_port(steps: Preprocess, port: Port) -> Preprocess:
    """An input that takes pixels says itself how they are normalised."""
    if not port.mean and port.dtype != "uint8":
        return steps
    own = {"mean": port.mean or [0.0], "std": port.std or [1.0]}
    for name, values in own.items():
        given = getattr(steps, name)
        is_same = 1 in (len(given), len(values)) or len(given) == len(values)
        if given != Preprocess.model_fields[name].default and not (is_same and np.allclose(given, values, atol=1e-4)):
            takes = f"interface gives it the {name} {values}" if port.mean else "it takes pixels as they are"
            message = f'pictures are read with the {name} {given} for "{port.name}", and {takes}'
            raise UsageError(message, hint=f"give `preprocess` the {name} {values}")
    return steps.model_copy(update=own)


def _as_viewed(file: Path, channels: int) -> Image.Image:
    """Upright, from 0 to 255, and over white where it is transparent."""
    try:
        with Image.open(file) as stored:
            picture = ImageOps.exif_transpose(stored)
        if picture.mode == "F" or (picture.mode == "I" and stored.format == "TIFF"):
            values = np.asarray(picture)
            if picture.mode == "I" or not 0 <= values.min() <= values.max() <= 1:
                raise ValueError(f"it has 32-bit values from {values.min():g} to {values.max():g}, with no known white")
            return Image.fromarray(values * 255)
        if picture.mode.startswith("I"):
            picture = Image.fromarray((np.asarray(picture) / 257).round().clip(0, 255).astype(np.uint8))
        if picture.has_transparency_data:
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        return picture.convert("RGB" if channels == 3 else "L")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        cause = str(error).replace(str(file), file.name)
        hint = "save it with 8 or 16 bits, or as floats from 0 to 1; or give the values in an .npy file"
        raise UsageError(f"cannot read the picture {file.parent.name}/{file.name}: {cause}", hint=hint) from None


def _tensor(picture: Image.Image, shape: list[int], steps: Preprocess) -> Array:
    channels, height, width = shape
    if steps.crop not in (None, (height, width)) and not steps.crop == height == width:
        raise UsageError(f"the crop is {steps.crop}, and the model takes {height} by {width}")
    size = _resized(picture, height, width, steps)
    if (size[0] < width or size[1] < height) and steps.fit != "contain":
        raise UsageError(
            f"resizing gives {size[1]} by {size[0]}, less than the {height} by {width} that the model takes"
        )
    if not {len(steps.mean), len(steps.std)} <= {1, channels}:
        raise UsageError(f"mean and std need one value, or one for each of the model's {channels} channels")
    mean, std = np.array(steps.mean, np.float32), np.array(steps.std, np.float32)
    resized = np.atleast_3d(np.asarray(picture.resize(size, Image.Resampling[steps.interpolation.upper()]), np.float32))
    pixels = np.full((height, width, channels), (mean * 255).round())
    (rows, into_rows), (columns, into_columns) = _centred(size[1], height), _centred(size[0], width)
    pixels[into_rows, into_columns] = resized[rows, columns]
    return np.transpose((pixels / 255 - mean) / std, (2, 0, 1))


def _resized(picture: Image.Image, height: int, width: int, steps: Preprocess) -> tuple[int, int]:
    """Its width and height before the crop."""
    if not isinstance(steps.resize, tuple):
        covering = max(width / picture.width, height / picture.height)
        factor = steps.resize / min(picture.size) if steps.resize else covering
        return int(picture.width * factor + 1e-6), int(picture.height * factor + 1e-6)
    if steps.fit == "stretch":
        return steps.resize[::-1]
    ratios = picture.height / steps.resize[0], picture.width / steps.resize[1]
    ratio = min(ratios) if steps.fit == "cover" else max(ratios)
    return max(1, round(picture.width / ratio)), max(1, round(picture.height / ratio))


def _centred(have: int, wanted: int) -> tuple[slice, slice]:
    """Along one axis: the part of the picture that is kept, and where it goes."""
    if have >= wanted:
        return slice(start := round((have - wanted) / 2), start + wanted), slice(None)
    return slice(None), slice(start := (wanted - have) // 2, start + have)
