"""The program takes and gives what `interface` says, and computes what the model does."""

from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import qpipe
from qpipe import UsageError
from qpipe.outputs.finished import infer
from qpipe.pipeline.session import Session
from tests.support import ZOO, applied, rerun, run, slow, zoo

M55, U55, U85 = "cortex-m55", "ethos-u55-128", "ethos-u85-256"
cameras = zoo("cameras")
LAST = {"layout": "channels-last"}
PIXELS = {"mean": cameras.MEAN, "std": cameras.STD}


def stem(target, image=None, output=None, *, takes="normalized", size=16, depth=0, **keys):
    given = {"takes": takes, "size": size}
    spec = {
        "qpipe": 1,
        "model": {"source": f"{ZOO}/cameras.py:stem", "args": given | {"depth": depth}, "hermetic": True},
        "data": {"calibration": {"source": f"{ZOO}/cameras.py:pictures", "args": given | {"count": 8}}},
        "target": target,
        "interface": {"inputs": {"image": image or {}}, "outputs": {"output": output or {}}},
    }
    Path("stem.yaml").write_text(yaml.safe_dump(spec | keys))
    return qpipe.build("stem.yaml")


def decibels(expected, actual):
    return 10 * np.log10(np.square(expected).sum() / np.square(expected - actual).sum())


def raw_outputs(report, data):
    with Session() as session:
        return next(iter(infer(Path(report.folder), Path(data), None, True, session).outputs.values()))


@pytest.mark.parametrize(
    ("target", "dtype", "gives", "keys"),
    [
        (U55, "uint8", "int8", {}),
        slow(M55, "uint8", "uint8", {}),
        slow(M55, "int8", "float", {"fixes": "none"}),
        slow(U85, "int16", "int16", {"quantizer": {"io": "uint8"}}),
        slow(U85, "uint8", "uint8", {"quantizer": "a16w8"}),
        slow({"name": "cortex-m4", "runtime": "standalone"}, "uint8", "uint8", {}),
        slow("xnnpack", "int8", "int8", {}),
        slow("portable", "float", "float", {}),
    ],
)
def test_firmware_gives_raw_pixels_with_their_channels_last(target, dtype, gives, keys):
    report = stem(target, {"dtype": dtype, **LAST, **PIXELS}, {"dtype": gives, **LAST}, **keys)
    assert report.passed
    assert "fixes" in keys or not report.findings
    (image,), (output,) = report.inputs, report.outputs
    assert (image.shape, output.shape, image.dtype.removesuffix("32"), output.dtype.removesuffix("32")) == (
        [1, 16, 16, 3],
        [1, 8, 8, 16],
        dtype,
        gives,
    )
    pixels = cameras.pictures("bytes", seed=3).numpy()
    codes = pixels if dtype == "float" else (pixels.astype(int) + image.zero_point).astype(dtype)
    assert (image.scale, image.zero_point) == {"float": (None, None), "int8": (1, -128)}.get(dtype, (1, 0))
    np.save("pixels.npy", codes)
    given = (raw_outputs(report, "pixels.npy")[:, 0].astype(float) - (output.zero_point or 0)) * (output.scale or 1)
    with torch.no_grad():
        expected = cameras.stem()[0](cameras.pictures(seed=3)).movedim(1, -1).numpy()
    for border in (np.s_[:, 0], np.s_[:, :, 0], np.s_[:, 1:, 1:]):
        assert decibels(expected[border], given[border]) > 30


@pytest.mark.slow
def test_run_headers_bundles_and_the_runner_follow_it():
    runner = ["sh", "-c", 'cp "$1" "$0"; head -c 1024 /dev/zero > "$2-0.bin"', str(Path("seen.bin").absolute())]
    verify = {"command": [*runner, "{input}", "{output}", "{pte}"], "samples": 1}
    stem(U55, {"dtype": "uint8", **LAST, **PIXELS}, {"dtype": "int8", **LAST}, verify=verify)
    first = cameras.pictures("bytes", count=8)[0].numpy().tobytes()
    assert Path("seen.bin").read_bytes() == first

    report = stem(U55, {"dtype": "uint8", **LAST, **PIXELS}, {"dtype": "int8", **LAST}, outputs=["c-array", "bundled"])
    assert first in Path("build/stem/stem.bpte").read_bytes()
    header = Path("build/stem/stem.h").read_text()
    for line in ("INPUT_0_SHAPE {1, 16, 16, 3}", "INPUT_0_CHANNELS_LAST 1", "INPUT_0_MEAN {", "typedef uint8_t"):
        assert line in header

    pixels = cameras.pictures("bytes", count=2, seed=3).numpy()
    Path("photos").mkdir()
    for index, picture in enumerate(pixels):
        Image.fromarray(picture).save(f"photos/{index}.png")
    (as_the_model,), (as_firmware,) = (run(report, [x]) for x in (cameras.pictures(count=2, seed=3).numpy(), pixels))
    assert as_the_model.shape == (2, 1, 16, 8, 8)
    assert np.array_equal(as_the_model, as_firmware)
    np.save("pixels.npy", pixels)
    assert np.array_equal(raw_outputs(report, "photos"), raw_outputs(report, "pixels.npy"))
    with pytest.raises(UsageError, match="far outside what normalised pixels can be"):
        run(report, [pixels.astype(np.float32)])


@pytest.mark.slow
@pytest.mark.parametrize("target", [U55, U85])
def test_a_stem_that_normalises_takes_no_longer_than_one_that_does_not(target):
    plain, normalizing = (
        stem(target, takes=x, size=96, depth=4, quantizer={"io": "int8"}) for x in ("normalized", "pixels")
    )
    assert (normalizing.findings, applied(normalizing)) == ([], {"input-normalization", "input-layer"})
    assert normalizing.metrics["npu_cycles"] <= 1.05 * plain.metrics["npu_cycles"]
    assert normalizing.metrics["sqnr_db"] > plain.metrics["sqnr_db"] - 1


@pytest.mark.slow
@pytest.mark.parametrize("target", [M55, U55])
def test_a_model_that_takes_bytes_needs_no_float(target):
    report = stem(target, takes="bytes", output={"dtype": "int8"})
    assert not report.findings
    assert not [op for op in report.operators if "quantize_per" in op]
    assert report.metrics["sqnr_db"] > 35


@pytest.mark.slow
def test_bytes_that_the_model_takes_as_floats_keep_their_values():
    (image,) = stem(U55, {"dtype": "uint8"}, takes="pixels").inputs
    assert (image.scale, image.zero_point) == (1, 0)


@pytest.mark.slow
@pytest.mark.parametrize("target", [M55, U55])
def test_the_notes_give_what_removes_them(target):
    report = stem(target, size=32)
    assert [note.message.partition(" takes ")[0] for note in report.notes] == [
        'converting "image", "output"',
        'transposing "image", "output"',
    ]
    ports = {"inputs": {"image": {}}, "outputs": {"output": {}}}
    for note in report.notes:
        for side, named in yaml.safe_load(note.yaml)["interface"].items():
            for name, setting in named.items():
                ports[side][name] |= setting
    stem(target, {"dtype": "int8"}, {"dtype": "int8"}, size=32)
    better = stem(target, ports["inputs"]["image"], ports["outputs"]["output"], size=32)
    assert (better.notes, better.metrics["copied_bytes"]) == ([], 0)
    assert better.metrics["ram_bytes"] < report.metrics["ram_bytes"] * 0.7
    assert "quantize" not in rerun(better), "a layout needs no other calibration"


@pytest.mark.parametrize(
    ("target", "image", "keys", "message"),
    [
        (M55, {"dtype": "int16"}, {}, "cortex-m55 cannot have int16 inputs"),
        (M55, {"dtype": "int8"}, {"quantizer": "none"}, "a float build cannot have int8 inputs"),
        (M55, {"mean": [0.5, 0.5]}, {}, 'mean has 2 values, and axis 1 of "image" has 3 channels'),
        (M55, {"mean": [123.7, 116.3, 103.5]}, {}, "pixels go from 0 to 1 there"),
        (M55, {"std": 0}, {}, "greater than 0"),
        (M55, {"dtype": "int8"}, {"takes": "bytes"}, '"image" is uint8 in the model'),
        (M55, {}, {"interface": {"inputs": {"imgae": LAST}}}, 'the model has no input "imgae"'),
    ],
)
def test_an_interface_that_cannot_be_is_refused_at_its_key(target, image, keys, message):
    with pytest.raises(UsageError, match=message) as refusal:
        stem(target, image, **keys)
    assert refusal.value.location.line > 1
