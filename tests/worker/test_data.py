"""The data that people have. The readers run in this process; one build shows that they are wired in."""

import codecs
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import qpipe
from qpipe.facts import Port
from qpipe.spec.sections import DataSpec
from qpipe.worker.frontend.data import readers
from qpipe.worker.frontend.data.records import as_tensor

X = np.arange(24, dtype=np.float32).reshape(4, 1, 2, 3) / 4 - 1.25
Y = np.array([2, 0, 1, 2])
PORT = Port(name="x", shape=[1, 1, 2, 3], dtype="float32")


def read(path, ports=(PORT,), **keys):
    records = list(readers.records(DataSpec(path=str(path), **keys), list(ports), None, 0, ("data",)))
    inputs = [np.stack([as_tensor(record.arrays[at], port) for record in records]) for at, port in enumerate(ports)]
    return inputs, [record.label for record in records]


def folder_of_samples():
    Path("samples").mkdir()
    for index in range(4):
        torch.save((torch.tensor(X[index : index + 1]), int(Y[index])), f"samples/{index}.pt")
    Path("samples/.DS_Store").write_bytes(b"\0")
    Path("samples/notes.txt").write_text("hello")


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.npz", lambda: np.savez("a.npz", y=Y, x=X, names=np.array(["a"], dtype=object))),
        ("a.npz", lambda: np.savez_compressed("a.npz", X[:, None].astype(np.float64), y=Y)),
        ("a.npz", lambda: np.savez("a.npz", np.asfortranarray(X[:, 0]).astype(">f4"), y=Y[:, None])),
        ("a.pt", lambda: torch.save({"x": torch.tensor(X), "y": torch.tensor(Y)}, "a.pt")),
        ("a.pt", lambda: torch.save((torch.tensor(X), torch.tensor(Y)), "a.pt")),
        ("a.pt", lambda: torch.save([(torch.tensor(x), int(y)) for x, y in zip(X, Y, strict=True)], "a.pt")),
        ("samples", folder_of_samples),
    ],
)
def test_arrays(name, save):
    save()
    (inputs,), labels = read(name, labels="y")
    assert np.array_equal(inputs, X[:, None])
    assert labels == list(Y)
    assert len(read(name, limit=3)[1]) == 3


def test_arrays_go_by_name_before_order():
    ports = [PORT, PORT.model_copy(update={"name": "z"})]
    np.savez("a.npz", z=-X, x=X)
    assert np.array_equal(read("a.npz", ports)[0][1], -X[:, None])


@pytest.mark.parametrize(
    ("arrays", "text"),
    [
        ({"x": np.zeros((4, 5, 6, 3))}, "looks NHWC"),
        ({"x": np.zeros((4, 90))}, "the first axis counts samples"),
        ({"x": np.zeros((0, 3, 5, 6))}, "holds no samples"),
        ({"a": np.zeros(1), "b": np.zeros(1)}, r"holds \[a, b\], and the model takes \[x\]"),
        ({"x": np.array(["text"])}, "not numbers"),
    ],
)
def test_arrays_that_do_not_fit(arrays, text):
    np.savez("a.npz", **arrays)
    with pytest.raises(qpipe.UsageError, check=lambda error: re.search(text, f"{error.message} {error.hint}")):
        read("a.npz", [Port(name="x", shape=[1, 3, 5, 6], dtype="float32")])


def test_damaged_files_and_wrong_labels():
    np.savez("a.npz", x=X, y=Y[:3])
    with pytest.raises(qpipe.UsageError, match="3 labels for 4 samples"):
        read("a.npz", labels="y")
    with pytest.raises(qpipe.UsageError, match="takes int64"):
        read("a.npz", [PORT.model_copy(update={"dtype": "int64"})])
    Path("a.npz").write_bytes(Path("a.npz").read_bytes()[:100])
    with pytest.raises(qpipe.UsageError, match="not a readable"):
        read("a.npz")


CSV = "a,b,c,d,e,f,label\n" + "".join(",".join(map(str, [*x.ravel(), y])) + "\n" for x, y in zip(X, Y, strict=True))


@pytest.mark.parametrize(
    "content",
    [
        CSV.encode(),
        codecs.BOM_UTF8 + CSV.replace("\n", "\r\n").upper().encode(),
        CSV.replace(",", "\t").encode("utf-16"),
        CSV.replace(",", ";").replace(".", ",").encode(),
        ("Mesures d'été, 2024\n\n" + CSV.replace(",", ", ") + "\n,,,\n").encode("cp1252"),
        ("sep=;\n" + CSV.replace(",", ";")).encode(),
        "".join(f'"{index - 1 if index else ""}",{line}\n' for index, line in enumerate(CSV.splitlines())).encode(),
        CSV.replace("a,b,c,d,e,f", "0,1,2,3,4,5").encode(),
        CSV.replace("label\n", "label\nV,V,V,V,V,V,-\n# a comment\n").encode(),
    ],
    ids=["clean", "windows", "utf-16 tabs", "decimal comma", "title", "sep", "row index", "numbered header", "units"],
)
def test_csv(content):
    Path("a.csv").write_bytes(content)
    (inputs,), labels = read("a.csv", labels="label")
    assert np.array_equal(inputs, X[:, None])
    assert labels == list(Y)


@pytest.mark.parametrize(
    ("old", "new", "text"), [("0.5,", "n/a,", '"n/a"'), ("0.5,", ",", "nothing"), ("0.5,", "", "6 columns, not 7")]
)
def test_csv_names_the_line(old, new, text):
    Path("a.csv").write_text(CSV.replace(f",{old}", f",{new}", 1))
    with pytest.raises(qpipe.UsageError, match=text) as failure:
        read("a.csv", labels="label")
    assert failure.value.location.line == 3


@pytest.mark.parametrize("cell", ["#DIV/0!", "#N/A", "#NAME?", "####"])
def test_a_spreadsheets_error_is_not_a_comment(cell):
    Path("a.csv").write_text(f"{CSV}{cell},1,2,3,4,5,0\n")
    with pytest.raises(qpipe.UsageError, match="not a plain number"):
        read("a.csv", labels="label")


def test_pictures_are_read_as_a_viewer_shows_them():
    upright = np.repeat(np.array([[0, 60, 120], [180, 240, 255]], np.uint8)[..., None], 3, -1)
    for name in ("cat", "dog"):
        Path("photos", name).mkdir(parents=True)
    exif = Image.Exif()
    exif[0x0112] = 6
    transparent = np.dstack([np.where(upright == 255, 0, upright), np.where(upright[..., 0] == 255, 0, 255)]).astype(
        np.uint8
    )
    Image.fromarray(upright).save("photos/cat/a.PNG")
    Image.fromarray(np.rot90(upright)).save("photos/cat/b.png", exif=exif)
    Image.fromarray(upright[..., 0]).save("photos/cat/c.png")
    Image.fromarray(transparent).save("photos/dog/d.png")
    Image.fromarray(upright[..., 0].astype(np.uint16) * 257).save("photos/dog/e.png")
    Path("photos/dog/._d.png").write_bytes(b"resource fork")
    port = Port(name="x", shape=[1, 3, 2, 3], dtype="float32")
    (inputs,), labels = read("photos", [port], labels="folders", preprocess={"mean": 0.5, "std": 0.25})
    assert np.allclose(inputs, (upright.transpose(2, 0, 1) / 255 - 0.5) / 0.25, atol=1e-6)
    assert labels == [0, 1, 0, 1, 0]
    Path("photos/dog/f.jpg").write_text("not a picture")
    with pytest.raises(qpipe.UsageError, match=r"dog/f\.jpg"):
        read("photos", [port])


def test_resize_and_crop_are_torchvisions():
    transforms = pytest.importorskip("torchvision.transforms")
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(37, 61, 3), dtype=np.uint8))
    picture.save("a.png")
    expected = transforms.Compose([transforms.Resize(20), transforms.CenterCrop(16), transforms.ToTensor()])(picture)
    (inputs,), _ = read(
        "a.png", [Port(name="x", shape=[1, 3, 16, 16], dtype="float32")], preprocess={"resize": 20, "crop": 16}
    )
    assert np.allclose(inputs[0, 0], expected)


@pytest.mark.slow
def test_a_dataset_and_a_data_loader(digits):
    digits.with_name("data.py").write_text(
        "import numpy as np, torch\n"
        "def dataset(file):\n"
        "    arrays = np.load(file)\n"
        "    return torch.utils.data.TensorDataset(*(torch.tensor(arrays[name]) for name in arrays))\n"
        "def loader(file):\n"
        "    return torch.utils.data.DataLoader(dataset(file), batch_size=48)\n"
    )
    data = {
        "calibration": {"path": None, "source": "digits/data.py:loader", "args": {"file": "calibration.npz"}},
        "evaluation": {"path": None, "source": "digits/data.py:dataset", "args": {"file": "evaluation.npz"}},
    }
    from_code, from_files = qpipe.build(digits, set={"data": data}), qpipe.build(digits)
    assert (from_code.pte.sha256, from_code.metrics) == (from_files.pte.sha256, from_files.metrics)
