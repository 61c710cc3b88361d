"""`qpipe run` reads data as the build did."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
import yaml
from PIL import Image

import qpipe

RNG = np.random.default_rng(0)
ROWS = [[0.5, -1.5, 2.25], [3.5, 0.25, -4.5], [1.5, 7.5, 0.75]]
MODEL = """
import torch
class Same(torch.nn.Module):
    def forward(self, x):
        return {"allow_pickle": x * 1}
class Fading(torch.nn.Module):
    def forward(self, x, gain):
        return {"allow_pickle": x * gain, "next": gain / 2}
class Total(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1, 3))
    def forward(self, x):
        return {"allow_pickle": self.total.add_(x) * 1}
"""


def build(data, shape=(1, 3), name="Same", **keys):
    """A program that gives back its input, under a name that `numpy.savez` would take for its own keyword."""
    Path("model.py").write_text(MODEL)
    model = {"source": f"model.py:{name}", "inputs": [{"shape": list(shape)}]}
    Path("s.yaml").write_text(yaml.safe_dump({"qpipe": 1, "model": model, "data": data, "target": "portable"} | keys))
    report = qpipe.build("s.yaml")
    assert report.passed
    return report


@pytest.fixture
def run(cli):
    """Gives the outputs, or the message of a refusal."""

    def outputs(*arguments):
        result = cli("run", "build/s", *arguments, "--json")
        return result.json["error"]["message"] if result.status else np.squeeze(result.json["outputs"]["allow_pickle"])

    return outputs


def table(header, row, name="other.csv"):
    Path(name).write_text("\n".join([header, *(row.format(*values) for values in ROWS)]))
    return name


def test_columns_go_by_the_builds_names(run):
    build({"evaluation": {"path": table("t,c,b,a,kind", "9,{2},{1},{0},1", "a.csv"), "columns": ["a", "b", "c"]}})
    np.save("a.npy", ROWS)
    assert run("a.csv").tolist() == run("a.npy").tolist() == ROWS
    assert run(table("B;A;C", "{1};{0};{2}")).tolist() == ROWS
    assert run(table("", "{},{},{}")).tolist() == ROWS
    assert "the build read [a, b, c]" in run(table("b,a,temperature", "{1},{0},{2}"))
    assert run("other.csv", "--columns", "a,b,temperature").tolist() == ROWS


@pytest.mark.slow
@pytest.mark.parametrize(
    ("header", "row", "keys", "other"),
    [
        ("a,b,c", "{},{},{}", {}, ("c,a,b", "{2},{0},{1}")),
        ("", "1,{},{},{}", {"labels": "first"}, ("", "{},{},{}")),
        ("", "{2},{1},{0}", {"columns": [3, 2, 1]}, ("", "{2};{1};{0}")),
        ("4.5,1.5,2.5", "{},{},{}", {"header": True}, ("", "{},{},{}")),
        ("a,b,c,kind", "{},{},{},1", {"labels": "last"}, ("t,a,b,c", "9,{},{},{}")),
    ],
)
def test_other_settings_of_a_table_are_remembered(run, header, row, keys, other):
    build({"evaluation": {"path": table(header, row, "a.csv"), **keys}})
    assert run("a.csv").tolist() == run(table(*other)).tolist() == ROWS


@pytest.mark.slow
def test_each_file_is_still_a_sequence(run):
    Path("all").mkdir()
    for name in "ab":
        np.save(f"all/{name}.npy", ROWS)
    build({"evaluation": {"path": "all", "sequences": True}}, name="Total")
    assert run("all").tolist() == np.cumsum(ROWS, 0).tolist() * 2


def test_integers_are_values_where_the_builds_were(run):
    np.save("a.npy", stored := RNG.integers(0, 50, (64, 3), np.uint8))
    (port,) = build(
        {"calibration": "a.npy"}, target="cortex-m4", interface={"inputs": {"x": {"dtype": "uint8"}}}
    ).inputs
    assert np.allclose(run("a.npy"), stored, atol=1.5)
    assert np.allclose(run("a.npy", "--codes"), (stored.astype(int) - port.zero_point) * port.scale, atol=0.5)


@pytest.mark.slow
def test_bytes_are_pixels_for_an_input_with_a_mean(run):
    np.save("a.npy", pixels := RNG.integers(0, 256, (64, 3, 2, 2), np.uint8))
    interface = {"inputs": {"x": {"dtype": "uint8", "mean": [0.4, 0.5, 0.6], "std": [0.25]}}}
    build({"calibration": "a.npy"}, (1, 3, 2, 2), target="cortex-m4", interface=interface)
    assert np.allclose(run("a.npy"), (pixels / 255 - np.reshape([0.4, 0.5, 0.6], (3, 1, 1))) / 0.25, atol=0.03)


@pytest.mark.parametrize(
    ("low", "high", "picture", "sound"),
    [
        pytest.param(0, 1, 0.8, 0.5, marks=pytest.mark.slow),
        pytest.param(-1, 1, None, 0.5, marks=pytest.mark.slow),
        (0, 255, 204, None),
    ],
)
def test_pictures_and_sounds_get_the_scale_of_the_builds_arrays_or_are_refused(run, low, high, picture, sound):
    np.save("a.npy", RNG.uniform(low, high, (32, 1, 1, 4)))
    build({"evaluation": "a.npy"}, (1, 1, 1, 4))
    Image.new("L", (4, 1), 204).save("a.png")
    soundfile.write("a.wav", np.full(4, 0.5), 8000)
    for file, expected in (("a.png", picture), ("a.wav", sound)):
        assert np.allclose(run(file), expected) if expected else "the build's samples went from" in run(file)


@pytest.mark.parametrize(("gain", "expected"), [([4, 4, 4], [4, 2, 1]), ([1, 2, 3], 'the data has no "gain"')])
def test_a_fed_input_that_the_data_leaves_out_starts_where_the_build_started_it(run, gain, expected):
    np.savez("own.npz", x=np.float32(ROWS), gain=np.float32([gain] * 3))
    model = {"source": "model.py:Fading", "inputs": [{"shape": [1, 3]}] * 2}
    build({"evaluation": "own.npz"}, model=model, interface={"outputs": {"next": {"feeds": "gain"}}})
    np.save("ones.npy", np.ones((3, 3), "f4"))
    result = run("ones.npy")
    assert expected in result if isinstance(expected, str) else result[:, 0].tolist() == expected
