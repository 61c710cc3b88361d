"""Pictures with many bits, many frames, odd sizes, and damage."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import qpipe
from tests.worker.reading import records, values

RNG = np.random.default_rng(0)
COUNTS = RNG.integers(29_000, 29_300, (4, 6, 4), np.uint16)


def frames(*where, **keys):
    first, *others = (Image.new("L", (6, 4), level) for level in (10, 90, 170))
    first.save(*where, save_all=True, append_images=others, **keys)


def png(pixels, colour_type, size=None):
    """Pillow writes no colours of 16 bits."""

    def chunk(name, body):
        return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))

    header = struct.pack(">2I5B", *(size or pixels.shape[1::-1]), 16, colour_type, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    chunks = chunk(b"IHDR", header), chunk(b"IDAT", rows), chunk(b"IEND", b"")
    Path("a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))
    return "a.png"


def tiff(pixels, order, is_deflated):
    body = pixels.astype(f"{order}u2").tobytes()
    body = zlib.compress(body) if is_deflated else body
    tags = {256: 6, 257: 4, 258: 16, 259: 8 if is_deflated else 1, 262: 2, 273: 122, 277: 3, 278: 4, 279: len(body)}
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(tags))
    Path("a.tif").write_bytes(header + entries + bytes(4) + body)
    return "a.tif"


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
@pytest.mark.parametrize("channels", [1, 3])
def test_grey_of_16_bits_keeps_them(name, channels):
    Image.fromarray(COUNTS[..., 0]).save(name)
    assert np.allclose(values(name, [1, channels, 4, 6]) * 65535, COUNTS[..., 0], atol=0.05)


@pytest.mark.parametrize(
    "save",
    [
        lambda x: png(x, 2),
        lambda x: png(np.dstack([x, np.full((4, 6), 65535)]), 6),
        *(lambda x, a=order, b=packed: tiff(x, a, b) for order in "<>" for packed in (False, True)),
    ],
)
def test_colours_of_16_bits_keep_them(save):
    assert np.allclose(values(save(COUNTS[..., :3]), [1, 4, 6, 3])[0] * 65535, COUNTS[..., :3], atol=0.05)


def test_bits_that_would_be_lost_are_refused():
    with pytest.raises(qpipe.UsageError, match="only 8 bits could be read"):
        records(png(COUNTS[..., :2], 4), [1, 1, 4, 6])
    Path("a.ppm").write_bytes(b"P6 6 4 65535\n" + COUNTS[..., :3].astype(">u2").tobytes())
    with pytest.raises(qpipe.UsageError, match="only 8 bits could be read"):
        records("a.ppm", [1, 3, 4, 6])
    with pytest.raises(qpipe.UsageError, match="a uint8 input leaves it 2 levels"):
        records(png(COUNTS[..., 0], 0), [1, 1, 4, 6], dtype="uint8")


@pytest.mark.parametrize("name", ["a.tiff", "a.gif", "a.png", "a.webp"])
def test_each_frame_is_a_sample_with_the_files_label(name):
    Path("all/7").mkdir(parents=True)
    frames(f"all/7/{name}", lossless=True)
    found = records("all", [1, 1, 4, 6], dtype="uint8", labels="folders")
    assert [(x.arrays[0].mean(), x.label) for x in found] == [(10, 7), (90, 7), (170, 7)]


def test_a_cameras_preview_is_no_sample():
    frames("a.jpg", "MPO")
    assert len(records("a.jpg", [1, 1, 4, 6])) == 1


def test_the_last_batch_is_filled_up():
    frames("a.tif")
    assert values("a.tif", [2, 1, 1, 1], dtype="uint8").ravel().tolist() == [10, 90, 170, 10]


@pytest.mark.filterwarnings("ignore:::PIL.*")
@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.gif", "a.jpg", "a.webp", "a.bmp"])
def test_a_damaged_picture_is_named(name):
    """Whatever is damaged, the file is either read or refused as bad input."""
    noise = [Image.fromarray(RNG.integers(0, 256, (20, 20), np.uint8)) for _ in range(2)]
    noise[0].save(name, **{} if name in ("a.jpg", "a.bmp") else {"save_all": True, "append_images": noise[1:]})
    whole, refused = Path(name).read_bytes(), 0
    for at in range(0, len(whole), 7):
        for damaged in (whole[:at], whole[:at] + bytes(4) + whole[at + 4 :]):
            Path(name).write_bytes(damaged)
            try:
                records(name, [1, 1, 4, 4])
            except qpipe.UsageError as error:
                assert name in error.message
                refused += 1
    assert refused


@pytest.mark.parametrize("side", [13_000, 60_000])
def test_a_picture_beyond_the_limit_is_not_unpacked(side):
    with pytest.raises(qpipe.UsageError, match=r"limit .*150,000,000"):
        records(png(COUNTS[..., 0], 0, (side, side)), [1, 1, 4, 4])


@pytest.mark.parametrize("is_tall", [False, True])
def test_only_the_centre_of_a_thin_picture_is_enlarged(is_tall):
    strip = RNG.integers(0, 256, (2, 2_000_000), np.uint8)
    for name, pixels in (("thin.png", strip), ("centre.png", strip[:, 999_995:1_000_005])):
        Image.fromarray(pixels.T if is_tall else pixels).save(name, compress_level=0)
    thin, centre = (values(name, [1, 1, 512, 512]) for name in ("thin.png", "centre.png"))
    assert np.allclose(thin, centre, atol=1.1 / 255)
