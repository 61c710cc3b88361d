"""The data that people have. The readers run in this process; one build shows that they are wired in."""

import codecs
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import qpipe
from qpipe.facts import Port
from qpipe.spec.sections import DataSpec, ModelSpec
from qpipe.worker.frontend import loader
from qpipe.worker.frontend.data import readers
from qpipe.worker.frontend.data.query import Query
from qpipe.worker.frontend.data.records import as_tensor

X = np.arange(24, dtype=np.float32).reshape(4, 1, 2, 3) / 4 - 1.25
Y = np.array([2, 0, 1, 2])
KEY = ("data", "calibration")
PORT = Port(name="x", shape=[1, 1, 2, 3], dtype="float32")


def read(path, ports=(PORT,), **keys):
    records = list(readers.records(Query(DataSpec(path=str(path), **keys), list(ports), KEY), None, 0))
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


def test_a_header_alone_is_no_sample():
    Path("a.csv").write_text(CSV.partition("\n")[0])
    with pytest.raises(qpipe.UsageError, match="holds no row of 6 numbers"):
        read("a.csv", labels="label")


@pytest.mark.parametrize("cell", ["#DIV/0!", "#N/A", "#NAME?", "####"])
def test_a_spreadsheets_error_is_not_a_comment(cell):
    Path("a.csv").write_text(f"{CSV}{cell},1,2,3,4,5,0\n")
    with pytest.raises(qpipe.UsageError, match="not a plain number"):
        read("a.csv", labels="label")


THREE = [Port(name="x", shape=[1, 3], dtype="float32")]
ROWS = [[0.5, -1.5, 2.25], [3.5, 0.25, -4.5], [1.5, 7.5, 0.75]]


def table(header, row="{},{},{}", name="a.csv"):
    """In `row`, the fourth field counts from 0."""
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(
        "".join([f"{header}\n" * bool(header), *(f"{row}\n".format(*x, at) for at, x in enumerate(ROWS))])
    )
    return name


def refusal(*arguments, **keys):
    with pytest.raises(qpipe.UsageError) as failure:
        read(*arguments, **keys)
    return failure.value


def as_hinted(error):
    """The YAML that an error shows."""
    return yaml.safe_load(re.search(r"data: \{.*\}", error.hint)[0])["data"]["calibration"]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("x,y,z,label", "{},{},{},{}"),
        ("x,y,z,temperature", "{},{},{},{}"),
        ("a,b,c,target", "{},{},{},{}"),
        ("timestamp,x,y,z,activity", "2026-01-0{3} 10:00,{0},{1},{2},walk"),
        ("x,y,z,note", "{},{},{},"),
        ("", "{},{},{},{}"),
    ],
)
def test_other_columns_are_asked_about_and_the_hint_works(header, row):
    settings = as_hinted(refusal(table(header, row), THREE))
    assert read(ports=THREE, **settings)[0][0][:, 0].tolist() == ROWS


@pytest.mark.parametrize(
    ("header", "row", "keys"),
    [
        (",a,b,c,kind", "1{3},{0},{1},{2},{3}", {"labels": "last"}),
        (",kind,a,b,c", "1{3},{3},{0},{1},{2}", {"labels": "first"}),
        ("Z,kind,Y,X", "{2},{3},{1},{0}", {"labels": "kind", "columns": ["x", "y", "z"]}),
        ("t,a,b,c,kind", "9,{},{},{},{}", {"labels": "last", "columns": "a..c"}),
        ("", "{3},9,{0},{1},{2}", {"labels": "first", "columns": [3, "4..5"]}),
        ("400,410,420,kind", "{},{},{},{}", {"labels": "kind"}),
        ("0,1,2,3", "{},{},{},{}", {"labels": "last"}),
    ],
)
def test_columns_and_labels(header, row, keys):
    (inputs,), labels = read(table(header, row), THREE, **keys)
    assert (inputs[:, 0].tolist(), labels) == (ROWS, [0, 1, 2])


@pytest.mark.parametrize(
    ("header", "keys", "text"),
    [
        ("a,b,label", {}, "the model takes 3 values"),
        (",a,b", {}, "the model takes 3 values"),
        ("a,b,c", {"columns": ["a", "b"]}, "are 2, and the model takes 3"),
        ("a,b,c", {"columns": [0, 1, 2]}, 'no column "0"'),
        ("a,a,c", {"columns": ["a", "a", "c"]}, '2 columns named "a"'),
        ("a,b,c", {"columns": "a..c", "labels": "c"}, "include the labels"),
    ],
)
def test_columns_that_do_not_fit(header, keys, text):
    assert text in refusal(table(header), THREE, **keys).message


@pytest.mark.parametrize(
    "header", ["400,410,420", "1,2,3", "31.5,63,125", "0.1,0.2,0.3", "400,410,top", "9.5,8.5,7.5", "3,1,2"]
)
def test_a_header_of_numbers_is_asked_about(header):
    settings = as_hinted(refusal(table(header), THREE))
    assert read(ports=THREE, **settings)[0][0][:, 0].tolist() == ROWS


@pytest.mark.parametrize("first", ["n/a,n/a,1.5", "NA,NA,NA", "1.5,,", "1.5", "1.5,oops,oops"])
@pytest.mark.parametrize("header", ["", "a,b,c\n"])
def test_a_broken_first_row_is_not_dropped(header, first):
    assert refusal(table(header + first), THREE).location.snippet == first


def test_a_row_of_totals_is_no_sample():
    Path("a.csv").write_text("site,x,y,z\nOslo,1.5,0.5,1\nBern,0.5,2.5,1\nTotal,2,3,2\n")
    assert refusal("a.csv", THREE, columns="x..z").location.line == 4


def test_a_first_row_that_counts_may_be_a_sample():
    Path("a.csv").write_text("0,1,2\n5,3,9\n")
    assert "could be a header" in refusal("a.csv", THREE).message
    assert read("a.csv", THREE, header=False)[0][0][:, 0].tolist() == [[0, 1, 2], [5, 3, 9]]


@pytest.mark.parametrize("text", ["0,1,2", "1,2,3\n4,5,6", "0,0,0\n0.5,1.5,0.5", "0.5,1,4\n3,1,2.5"])
def test_an_ordinary_first_row_is_a_sample(text):
    Path("a.csv").write_text(text)
    assert len(read("a.csv", THREE)[1]) == len(text.splitlines())


def test_files_have_to_agree_on_their_order():
    table("x,y,z", name="all/a.csv"), table("z,x,y", "{2},{0},{1}", "all/b.csv")
    assert read(ports=THREE, **as_hinted(refusal("all", THREE)))[0][0][:, 0].tolist() == ROWS * 2
    ports = [PORT, PORT.model_copy(update={"name": "z"})]
    Path("arrays").mkdir(), np.savez("arrays/1.npz", a=X, b=-X), np.savez("arrays/2.npz", b=-X, a=X)
    assert np.array_equal(read(ports=ports, **as_hinted(refusal("arrays", ports)))[0][1][4:], -X[:, None])


def test_arrays_and_tables_do_not_mix():
    table("", name="all/a.csv"), np.save("all/b.npy", ROWS)
    assert "both arrays and tables" in refusal("all", THREE).message


def test_arrays_go_by_name_in_any_case_and_none_is_dropped_from_the_middle():
    ports = [PORT, PORT.model_copy(update={"name": "z"})]
    np.savez("a.npz", Z=-X, X=X)
    assert np.array_equal(read("a.npz", ports)[0][1], -X[:, None])
    np.savez("a.npz", u=X, y=X, v=X)
    assert as_hinted(refusal("a.npz", ports))["columns"] == ["u", "y"]


def test_a_list_of_two_batches_and_a_batch_with_its_targets():
    x, y = torch.tensor(X), torch.tensor(Y)
    for found in ([x[:3], x[3:]], (x[:3], x[3:]), [x[:2], x[2:]], [x, y], (x, -x), [[x, -x]]):
        torch.save(found, "a.pt")
        assert np.array_equal(read("a.pt")[0][0], X[:, None])
    torch.save([torch.ones(4, 1), y], "a.pt")
    assert read("a.pt", [Port(name="x", shape=[1, 1], dtype="float32")])[0][0].ravel().tolist() == [1] * 4


def test_class_folders_of_arrays_share_a_limit_and_an_empty_one_counts():
    for name, gain in (("bird", 0), ("cat", 1), ("dog", -1)):
        Path("all", name).mkdir(parents=True)
        for index in range(4 * abs(gain)):
            np.save(f"all/{name}/{index}.npy", X[index] * gain)
    assert np.array_equal(read("all", limit=2)[0][0][:, 0], [X[0], -X[0]])
    assert read("all", labels="folders", limit=3)[1] == [1, 1, 2]


GREY = [Port(name="x", shape=[1, 1, 2, 2], dtype="float32")]


def greys(*names):
    for level, name in enumerate(names):
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), level).save(f"photos/{name}")


def labelled(**keys):
    (inputs,), labels = read("photos", GREY, **keys)
    return dict(zip((inputs[:, 0, 0, 0, 0] * 255).round().tolist(), map(int, labels), strict=True))


@pytest.mark.parametrize(
    ("file", "text", "keys"),
    [
        ("labels.csv", "file,label\nb/1.png,0\na/0.png,2\nb/2.png,2\n", {}),
        ("photos/labels.csv", "2;0\n0;1\n2;2\n", {"columns": [2, 1]}),
        ("photos/labels.csv", ",kind,id\n0,zebra,0.png\n1,ant,1.png\n2,zebra,2.png\n3,bee,absent.png\n", {}),
        ("labels.csv", "width,name,kind\n2,a\\0,2\n2,b\\1,0\n2,b\\2,2\n", {"columns": ["name", "kind"]}),
    ],
)
def test_labels_from_a_file(file, text, keys):
    greys("a/0.png", "b/1.png", "b/2.png")
    Path(file).write_text(text)
    assert labelled(labels="labels.csv", **keys) == {0: 2, 1: 0, 2: 2}


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("a/0.png,1\n", "no label for b/0.png"),
        ("0.png,1\n", "could be any of"),
        ("a/0.png,1\nb/0.png,0.5\n", "neither a name nor"),
        ("a/0.png,1\nb/0.png,1\na/0.png,2\n", "another label"),
        ("a/0.png,1\nb/0.png,n/a\n", 'and the label "n/a"'),
        ("a/0.png,cat\nb/0.png,Cat.\n", "both the labels"),
        ("a/0.png,1,2\nb/0.png,1,2\n", "needs a column of file names"),
    ],
)
def test_a_file_of_labels_that_leaves_doubt(text, problem):
    greys("a/0.png", "b/0.png")
    Path("labels.csv").write_text(text)
    assert problem in refusal("photos", GREY, labels="labels.csv").message


def test_an_empty_class_folder_of_pictures_keeps_its_number():
    greys("b/0.png", "c/0.png")
    Path("photos/a").mkdir()
    assert labelled(labels="folders") == {0: 1, 1: 2}


def test_a_float_tiff():
    values = np.array([[0.001, 0.25], [0.5, 1]], np.float32)
    Image.fromarray(values).save("a.tif")
    assert np.allclose(read("a.tif", [GREY[0].model_copy(update={"shape": [1, 3, 2, 2]})])[0][0], values)
    Image.fromarray(values * 900).save("a.tif")
    assert "from 0.9 to 900" in refusal("a.tif", GREY).message


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("size", [[32, 32], [32, 48]])
def test_preprocessing_is_timms(mode, size):
    timm = pytest.importorskip("timm")
    args = {"pretrained": False, "pretrained_cfg_overlay": {"crop_mode": mode, "input_size": [3, *size]}}
    model = loader.load(ModelSpec(source="timm:test_resnet", args=args))
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(45, 91, 3), dtype=np.uint8))
    picture.save("a.png")
    expected = timm.data.create_transform(**timm.data.resolve_model_data_config(model.module))(picture)
    port = Port(name="x", shape=[1, 3, *size], dtype="float32")
    assert np.allclose(read("a.png", [port], preprocess=model.preprocess.model_dump())[0][0], expected, atol=1e-5)


def test_a_timm_model_of_one_channel():
    pytest.importorskip("timm")
    model = loader.load(ModelSpec(source="timm:test_resnet", args={"pretrained": False, "in_chans": 1}))
    assert (model.args[0].shape[1], len(model.preprocess.mean), len(model.preprocess.std)) == (1, 1, 1)


@pytest.mark.slow
def test_the_summary_says_what_was_read(cli):
    table("t,x,y,z,kind", "9,{},{},{},{}", "all/a.csv")
    Path("all/notes.txt").touch()
    model = {"source": "torch.nn:Identity", "inputs": [{"shape": [1, 3]}]}
    data = {"evaluation": {"path": "all", "columns": "x..z", "labels": "kind"}}
    Path("s.yaml").write_text(yaml.safe_dump({"qpipe": 1, "model": model, "data": data, "target": "portable"}))
    assert "3 samples of x, y, z; labels from kind; 1 other file skipped" in cli("build", "s.yaml").out
    assert cli("run", "build/s", "all", "--json").json["outputs"]["output"][2] == [ROWS[2]]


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


def test_pictures_for_inputs_that_take_pixels():
    pixels = np.random.default_rng(0).integers(0, 256, (5, 4, 3), np.uint8)
    Path("photos").mkdir()
    Image.fromarray(pixels).save("photos/one.png")
    planes = pixels.transpose(2, 0, 1)[None]
    normalized = Port(name="x", shape=[1, 3, 5, 4], dtype="float32", mean=[0.4, 0.5, 0.6], std=[0.25])
    for port, expected in (
        (Port(name="x", shape=[1, 5, 4, 3], dtype="uint8"), pixels[None]),
        (Port(name="x", shape=[1, 5, 4, 3], dtype="float32"), pixels[None] / 255),
        (Port(name="x", shape=[1, 3, 5, 4], dtype="uint8"), planes),
        (normalized, (planes / 255 - np.reshape(normalized.mean, (3, 1, 1))) / 0.25),
    ):
        np.testing.assert_allclose(read("photos", [port])[0][0][0], expected, atol=1e-5)
    with pytest.raises(qpipe.UsageError, match=r"read with the mean \[0.1\] .* interface gives it the mean \[0.4"):
        read("photos", [normalized], preprocess={"mean": [0.1]})
