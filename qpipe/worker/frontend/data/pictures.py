"""Samples in a folder of pictures."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from qpipe.errors import UsageError
from qpipe.facts import Port
from qpipe.spec.sections import Preprocess
from qpipe.worker.frontend.data.records import Array, Record

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")


def read(folder: Path, files: list[Path], ports: list[Port], labelled: bool, steps: Preprocess) -> Iterator[Record]:
    shape = ports[0].shape
    if len(ports) != 1 or len(shape) != 4 or shape[1] not in (1, 3):
        takes = ", ".join(str(port.shape) for port in ports)
        raise UsageError(f"pictures fit one input of shape [N, 1 or 3, height, width], and the model takes {takes}")
    classes: dict[str, list[Path]] = {}
    for file in files:
        classes.setdefault(file.relative_to(folder).parts[0] if file.parent != folder else "", []).append(file)
    if labelled and "" in classes:
        hint = "put each picture in a folder named after its class, or remove `labels:`"
        raise UsageError(f"{classes[''][0].name} is in no class folder", hint=hint)
    numbered = all(name.isdecimal() for name in classes)
    numbers = {name: int(name) if numbered else index for index, name in enumerate(sorted(classes))}
    # Classes take turns, so that a limit keeps some of each.
    turns = itertools.zip_longest(*([(file, numbers[name]) for file in classes[name]] for name in sorted(classes)))
    ordered = [item for turn in turns for item in turn if item]
    for start in range(0, len(ordered) - shape[0] + 1, shape[0]):
        batch = ordered[start : start + shape[0]]
        pixels = np.stack([_tensor(_as_viewed(file, shape[1]), shape[1:], steps) for file, _ in batch])
        yield Record([pixels], np.array([number for _, number in batch]).squeeze() if labelled else None)


def _as_viewed(file: Path, channels: int) -> Image.Image:
    """Upright, 8 bits deep, and over white where it is transparent."""
    try:
        with Image.open(file) as stored:
            picture = ImageOps.exif_transpose(stored)
        if picture.mode.startswith("I"):
            picture = Image.fromarray((np.asarray(picture) / 257).round().clip(0, 255).astype(np.uint8))
        if picture.has_transparency_data:
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        return picture.convert("RGB" if channels == 3 else "L")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        cause = str(error).replace(str(file), file.name)
        raise UsageError(f"cannot read the picture {file.parent.name}/{file.name}: {cause}") from None


def _tensor(picture: Image.Image, shape: list[int], steps: Preprocess) -> Array:
    channels, height, width = shape
    if steps.crop not in (None, (height, width)) and not steps.crop == height == width:
        raise UsageError(f"the crop is {steps.crop}, and the model takes {height} by {width}")
    if isinstance(steps.resize, tuple):
        size = steps.resize[::-1]
    else:
        factor = (
            steps.resize / min(picture.size) if steps.resize else max(width / picture.width, height / picture.height)
        )
        size = int(picture.width * factor + 1e-6), int(picture.height * factor + 1e-6)
    if size[0] < width or size[1] < height:
        raise UsageError(
            f"resizing gives {size[1]} by {size[0]}, less than the {height} by {width} that the model takes"
        )
    if not {len(steps.mean), len(steps.std)} <= {1, channels}:
        raise UsageError(f"mean and std need one value, or one for each of the model's {channels} channels")
    picture = picture.resize(size, Image.Resampling[steps.interpolation.upper()])
    left, top = round((size[0] - width) / 2), round((size[1] - height) / 2)
    pixels = np.atleast_3d(np.asarray(picture.crop((left, top, left + width, top + height)), np.float32)) / 255
    return np.transpose((pixels - np.array(steps.mean, np.float32)) / np.array(steps.std, np.float32), (2, 0, 1))
