"""`limit` takes samples from all over the data, and data beyond qpipe's own limits is refused."""

import dataclasses
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

import qpipe
from qpipe import limits
from qpipe.pipeline import project
from qpipe.worker.frontend.data import sources
from tests.support import ROOT
from tests.worker.reading import records, source, values

ROWS = np.arange(200, dtype=np.float32)[:, None].repeat(2, 1)
"""Each sample is its own position. Five classes of 40 follow each other."""
TENSOR = "torch.arange(200.0)[:, None].repeat(1, 2)"


def files(suffix, rows_each):
    Path("all").mkdir()
    for start in range(0, 200, rows_each):
        name, rows = f"all/{start:03d}{suffix}", ROWS[start : start + rows_each]
        np.save(name, rows) if suffix == ".npy" else np.savetxt(name, rows + 0.0, delimiter=",")
    return "all"


SORTED = {
    "npy": lambda: np.save("a.npy", ROWS) or "a.npy",
    "npz": lambda: np.savez_compressed("a.npz", ROWS) or "a.npz",
    "pt": lambda: torch.save(list(torch.tensor(ROWS).split(16)), "a.pt") or "a.pt",
    "csv": lambda: np.savetxt("a.csv", ROWS, delimiter=",") or "a.csv",
    "a file each": lambda: files(".npy", 1),
    "shards": lambda: files(".csv", 70),
    "generator": lambda: source(f"load = lambda: (row for row in {TENSOR})"),
    "one buffer": lambda: source("def load(x=np.zeros(2)):\n for at in range(200):\n  x[:] = at\n  yield x"),
    "Dataset": lambda: source(f"load = TensorDataset({TENSOR})"),
    "DataLoader": lambda: source(f"load = DataLoader(TensorDataset({TENSOR}), 32)"),
    "own batches": lambda: source(
        f"load = DataLoader(TensorDataset({TENSOR}), batch_sampler=[range(99), range(99, 200)])"
    ),
}


@pytest.mark.parametrize("save", SORTED.values(), ids=SORTED)
def test_each_class_of_sorted_data_gets_its_share(save):
    taken = values(origin := save(), [1, 2], limit=20)[:, 0].tolist()
    assert taken == sorted(set(taken)) == values(origin, [1, 2], limit=20)[:, 0].tolist()
    shares = Counter(position // 40 for position in taken)
    assert (len(taken), len(shares)) == (20, 5)
    assert 3 <= min(shares.values()) <= max(shares.values()) <= 5
    assert np.array_equal(values(origin, [1, 2], limit=200), ROWS)


@pytest.mark.parametrize("count", [400, 60_000])
@pytest.mark.parametrize("period", [2, 3, 4, 5, 10])
def test_classes_that_take_turns_are_all_met(count, period):
    np.save("a.npy", np.arange(count)[:, None] % period)
    assert len(np.unique(values("a.npy", [1, 1], limit=40))) == period


def test_a_rare_class_is_kept_where_labels_show_it():
    np.savez("a.npz", x=ROWS, kind=(kinds := np.isin(range(200), [77, 78]) + 2 * (np.arange(200) == 199)))
    found = records("a.npz", [1, 2], labels="kind", limit=5)
    assert {int(x.label) for x in found} == {0, 1, 2}
    assert all(x.label == kinds[int(x.arrays[0][0, 0])] for x in found)


@pytest.mark.parametrize("name", ["{at:03d}.png", "{at:03d}/0.png", "{half}/{at:03d}.png"])
def test_only_the_pictures_that_are_taken_are_decoded(name):
    paths = [Path("all", name.format(at=at, half=at // 50)) for at in range(100)]
    for level, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (1, 1), level).save(path)
    taken = values("all", [2, 1, 1, 1], dtype="uint8", limit=5).ravel()
    assert sorted(taken // 10) == list(range(10))
    for level in set(range(100)) - set(taken):
        paths[level].write_text("not a picture")
    assert len(records("all", [2, 1, 1, 1], limit=5)) == 5


def test_a_long_sound_is_sampled_all_along():
    soundfile.write("a.wav", np.arange(200, dtype=np.int16).repeat(2), 8000)
    assert set(values("a.wav", [1, 2], dtype="int16", sample_rate=8000, limit=10)[:, 0] // 40) == set(range(5))


def test_a_dataset_is_asked_only_for_what_is_taken():
    code = (
        "class Huge(Dataset):\n def __len__(self): return 10**12\n def __getitem__(self, at): return [[at // 10**11]]"
    )
    huge = source(code.replace("[[at // 10**11]]", "np.array([at // 10**11])") + "\nload = Huge")
    assert values(huge, [1, 1], limit=10).ravel().tolist() == list(range(10))
    with pytest.raises(qpipe.UsageError, match="has 1,000,000,000,000 samples, and the limit is 1,000,000"):
        records(huge, [1, 1])


@pytest.mark.parametrize("origin", [SORTED["npy"], SORTED["shards"], SORTED["generator"], SORTED["Dataset"]])
def test_the_only_sequence_of_a_model_with_state_is_cut_short(origin):
    assert np.array_equal(values(origin(), [1, 2], has_state=True, limit=90), ROWS[:90])


@pytest.mark.parametrize("is_file", [False, True])
def test_sequences_are_taken_whole_and_from_all_over(is_file):
    np.savez("a.npz", x=ROWS.reshape(40, 5, 2), y=np.arange(40) // 8)
    origin = "a.npz" if is_file else source("load = lambda: zip(*np.load('a.npz').values())")
    found = records(origin, [1, 2], has_state=True, sequences=not is_file, labels="y", limit=27)
    frames = [int(x.arrays[0][0, 0]) for x in found]
    assert [x.starts for x in found] == [frame % 5 == 0 for frame in frames]
    assert all(frame % 5 == 0 or frame == frames[at - 1] + 1 for at, frame in enumerate(frames))
    assert (len(frames), [int(x.label) for x in found if x.label is not None]) == (27, [0, 1, 2, 3, 4])


@pytest.fixture
def lower(monkeypatch):
    """Brings a limit within the reach of a quick test."""
    monkeypatch.setattr(sources, "_LOOK_AHEAD_SAMPLES", 500)
    return lambda name, most: monkeypatch.setattr(limits, name, dataclasses.replace(getattr(limits, name), most=most))


ENDLESS = {
    "generator": "load = lambda: ((np.ones(2), at % 3) for at in itertools.count())",
    "loader": "class All(IterableDataset):\n def __iter__(self): return itertools.repeat((np.ones(2), 0))\n"
    "load = DataLoader(All(), 4)",
}


@pytest.mark.parametrize("code", ENDLESS.values(), ids=ENDLESS)
@pytest.mark.parametrize(("name", "most"), [("UNSIZED_SAMPLES", 300), ("UNSIZED_BYTES", 4000)])
def test_an_endless_source_needs_a_limit(lower, code, name, most):
    lower(name, most)
    assert [len(records(source(code), [1, 2], limit=limit)) for limit in (7, 600)] == [7, 600]
    with pytest.raises(qpipe.UsageError, check=lambda error: "it may never end" in error.hint):
        records(source(code), [1, 2])


def test_an_endless_iterator_with_a_length_gives_one_epoch():
    methods = "__len__ = lambda _: 3\n __getitem__ = lambda *_: np.ones((4, 2))\n __iter__ = itertools.count"
    assert len(records(source(f"class Batches:\n {methods}\nload = Batches"), [1, 2])) == 12


def test_sorted_classes_beyond_the_reach_of_a_limit_are_refused(lower):
    origin = source("load = lambda: ((np.ones(2), at // 200) for at in range(2000))")
    with pytest.raises(qpipe.UsageError, match="is sorted by class"):
        records(origin, [1, 2], labels="y", limit=10)


def promising(shape, fortran_order=False):
    with zipfile.ZipFile("a.npz", "w") as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"shape": shape, "descr": "<f4", "fortran_order": fortran_order})
    return "a.npz"


@pytest.mark.parametrize(
    ("origin", "shape", "keys", "text"),
    [
        (lambda: promising((10**9, 2)), [1, 2], {}, "1,000,000,000 samples"),
        (lambda: promising((10**6, 10**6)), [1, 10**6], {}, "4,000,000,000,000 bytes of samples"),
        (lambda: promising((10**10, 2), True), [1, 2], {"limit": 5}, "in one piece of 80,000,000,000 bytes"),
        (lambda: promising((3, 10**10, 2)), [1, 2], {"has_state": True}, "in one piece"),
        (lambda: promising((5, 2)), [1, 2], {}, "it was cut short"),
        (lambda: torch.save(torch.ones(2).expand(10**9, 2), "a.pt") or "a.pt", [1, 2], {}, "1,000,000,000 samples"),
        (lambda: "random", [1, 2], {"limit": 10**7}, "10,000,000 samples"),
    ],
)
def test_what_a_header_promises_is_refused_unread(origin, shape, keys, text):
    with pytest.raises(qpipe.UsageError, match=text):
        records(origin(), shape, **keys)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("ARCHIVE_BYTES", "npz"),
        ("LOADED_BYTES", "pt"),
        ("TABLE_BYTES", "csv"),
        ("SAMPLES", "shards"),
        ("SAMPLES", "a file each"),
        ("SAMPLE_BYTES", "generator"),
    ],
)
def test_each_limit_on_data_holds(lower, name, kind):
    lower(name, 150)
    with pytest.raises(qpipe.UsageError, match="the limit is 150"):
        records(SORTED[kind](), [1, 2])


@pytest.mark.parametrize(
    ("inputs", "text"),
    [
        ([{"shape": [1, 3, 9600, 9600]}], "the inputs have 276,480,000 elements"),
        ([{"shape": [768, {"name": "n", "max": 10**6}]}], "768,000,000 elements"),
        ([{"shape": [1]}] * 1001, "the inputs are 1,001 tensors"),
        ([{"name": "x", "shape": [1]}] * 2, 'two inputs are named "x"'),
    ],
)
def test_impossible_inputs_are_refused_with_the_spec(spec, inputs, text):
    with pytest.raises(qpipe.UsageError, match=text):
        project.load(spec(target="xnnpack", methods={"encode": {"inputs": inputs}}))


def test_the_manual_states_each_limit():
    table = (ROOT / "docs/models-and-data.md").read_text().partition("## Limits")[2]
    for limit in (x for x in vars(limits).values() if isinstance(x, limits.Limit)):
        sizes = f"{limit.most:,}", f"{limit.most >> 20} MiB", f"{limit.most >> 30} GiB"
        assert any(f"| {size} |" in table for size in sizes), limit


def test_a_source_runs_in_its_own_folder_and_leaves_it():
    Path("code").mkdir()
    np.save("code/rows.npy", ROWS)
    Path("code/rows_again.py").write_text("import numpy\ndef load():\n while True:\n  yield numpy.load('rows.npy')\n")
    here = Path.cwd()
    assert np.array_equal(values("code/rows_again.py:load", [1, 2], has_state=True, limit=300)[200:], ROWS[:100])
    assert Path.cwd() == here
