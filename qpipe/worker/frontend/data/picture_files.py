"""Decodes a picture file as a viewer shows it: every frame, upright, over white, and with all of its bits."""

import re
import struct
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin

from qpipe import limits
from qpipe.errors import UsageError
from qpipe.text import with_folder
from qpipe.worker.frontend.data.records import Array

_DAMAGED = (OSError, ValueError, SyntaxError, EOFError, TypeError, KeyError, IndexError, UserWarning, struct.error)
"""Pillow's decoders raise all of these."""
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_SUBFILE_TYPE, _THUMBNAIL_OR_MASK = 254, 0b101
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_HINT = "save it again with 8 or 16 bits, or as floats from 0 to 1; or give the values in an .npy file"


def frames(file: Path, channels: int) -> Iterator[list[Image.Image]]:
    """Yields each frame as its channels, from 0 to 255. They are floats if the file has more than 8 bits."""
    try:
        with _opened(file) as stored, _opened(file) as again:
            for index in range(_count(stored)):
                stored.seek(index)
                if not stored.width * stored.height:
                    raise ValueError(f"frame {index + 1} has no pixels")
                limits.PIXELS.require(stored.width * stored.height, f"{with_folder(file)} has")
                if not _tags(stored).get(_SUBFILE_TYPE, 0) & _THUMBNAIL_OR_MASK:
                    yield _channels(stored, again, channels)
    except Image.DecompressionBombError:
        message = f"{with_folder(file)} has more than the limit of {limits.PIXELS.most:,} pixels"
        raise UsageError(message, hint=limits.PIXELS.hint) from None
    except _DAMAGED as error:
        cause = str(error).replace(str(file), file.name)
        raise UsageError(f"cannot read the picture {with_folder(file)}: {cause}", hint=_HINT) from None


def _opened(file: Path) -> Image.Image:
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        return Image.open(file)


def _count(stored: Image.Image) -> int:
    if stored.format == "MPO":  # a JPEG, whose further frames are a camera's previews and depth maps
        return 1
    with warnings.catch_warnings():  # Pillow only warns where the list of a TIFF's pages breaks off
        warnings.filterwarnings("error", "Corrupt EXIF data|Truncated File Read")
        return getattr(stored, "n_frames", 1)


def _tags(stored: Image.Image) -> Any:
    return getattr(stored, "tag_v2", {})


def _channels(stored: Image.Image, again: Image.Image, channels: int) -> list[Image.Image]:
    if stored.mode == "F" or stored.mode.startswith("I"):
        return [Image.fromarray(_deep_grey(stored))] * channels
    if _has_deep_colour(stored):
        colours = _deep_colour(stored, again)
        planes = np.moveaxis(colours, -1, 0) if channels == 3 else [colours @ _LUMA]
        return [Image.fromarray(np.ascontiguousarray(plane)) for plane in planes]
    picture = ImageOps.exif_transpose(stored)
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return list(picture.convert("RGB" if channels == 3 else "L").split())


def _deep_grey(stored: Image.Image) -> Array:
    values, tags = np.asarray(ImageOps.exif_transpose(stored), np.float32), _tags(stored)
    if (stored.mode == "I" and tags) or (stored.mode == "F" and not 0 <= values.min() <= values.max() <= 1):
        raise ValueError(
            f"it has signed or 32-bit values from {values.min():g} to {values.max():g}, with no known white"
        )
    white = 1 if stored.mode == "F" else 2 ** tags.get(TiffImagePlugin.BITSPERSAMPLE, [16])[0] - 1
    zero_is_white = tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0
    return (white - values if zero_is_white else values) * 255 / white


def _arguments(tile: Any) -> tuple[Any, ...]:
    """Gives the arguments of a tile's decoder. The first is the layout of a pixel in the file, such as `RGB;16B`."""
    return tile[3] if isinstance(tile[3], tuple) else (tile[3],)


def _has_deep_colour(stored: Any) -> bool:
    if stored.format == "PNG":
        return any(";16" in _arguments(tile)[0] for tile in stored.tile)
    if stored.format == "PPM":
        return any(isinstance(white := _arguments(tile)[-1], int) and white > 255 for tile in stored.tile)
    return bool(max(_tags(stored).get(TiffImagePlugin.BITSPERSAMPLE, [8])) > 8)


def _deep_colour(stored: Any, again: Any) -> Array:
    """Reads 16-bit colours. Pillow keeps only the high byte, but gives the low one if told the other byte order."""
    again.seek(stored.tell())
    tiles = []
    for tile in again.tile:
        layout, *rest = _arguments(tile)
        is_planar = _tags(stored).get(TiffImagePlugin.PLANAR_CONFIGURATION, 1) != 1
        if is_planar or not re.fullmatch(r"RGB[AX]?;16[BLN]", layout):
            raise ValueError("its 16-bit channels are in a layout of which only 8 bits could be read")
        swapped = layout[:-1] + _OTHER_BYTE_ORDER[layout[-1]]
        tiles.append(tile._replace(args=(swapped, *rest) if rest else swapped))
    again.tile = tiles
    high, low = (np.asarray(ImageOps.exif_transpose(x), np.float32) for x in (stored, again))
    values = (high * 256 + low) / 257
    if stored.mode != "RGBA":
        return values[..., :3]
    opacity = values[..., 3:] / 255
    return np.asarray(values[..., :3] * opacity + 255 * (1 - opacity))
