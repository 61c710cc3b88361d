"""Sequences, samples of several sizes, and sounds."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

import qpipe
from qpipe.facts import Axis, Port
from qpipe.spec.sections import DataSpec
from qpipe.worker.frontend.data import readers
from qpipe.worker.frontend.data.query import Query
from qpipe.worker.frontend.data.series import Series

FRAME = Port(name="x", shape=[1, 4], dtype="float32")
SEQUENCES = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
TONE = np.sin(np.arange(100) / 3) / 2


def port(*shape, dtype="float32", name="x", **varying):
    varies = [Axis(axis=axis, name=size, min=2, max=shape[axis]) for size, axis in varying.items()]
    return Port(name=name, shape=list(shape), dtype=dtype, varies=varies)


def read(path, *ports, has_state=False, **keys):
    query = Query(DataSpec(path=str(path), **keys), list(ports), ("data", "calibration"), has_state)
    return list(readers.records(query, None, 0))


def sequence_files(suffix):
    for name, frames in zip("ab", SEQUENCES, strict=True):
        Path("files", name).mkdir(parents=True)
        file = f"files/{name}/frames{suffix}"
        np.save(file, frames) if suffix == ".npy" else np.savetxt(file, frames, delimiter=",")


@pytest.mark.parametrize(
    ("path", "save", "keys"),
    [
        ("a.npz", lambda: np.savez("a.npz", x=SEQUENCES, y=[0, 1]), {"labels": "y"}),
        ("a.npz", lambda: np.savez("a.npz", x=SEQUENCES[:, :, None], y=[[0], [1]]), {"labels": "y"}),
        (
            "a.pt",
            lambda: torch.save([(torch.tensor(SEQUENCES[y]), y) for y in (0, 1)], "a.pt"),
            {"labels": "y", "sequences": True},
        ),
        ("files", lambda: sequence_files(".npy"), {"labels": "folders", "sequences": True, "limit": 6}),
        ("files", lambda: sequence_files(".csv"), {"labels": "folders", "sequences": True, "header": False}),
    ],
)
def test_a_label_for_a_sequence_belongs_to_its_last_step(path, save, keys):
    save()
    found = read(path, FRAME, has_state=True, **keys)
    assert np.array_equal(np.concatenate([x.arrays[0] for x in found]), SEQUENCES.reshape(6, 4))
    assert [(x.starts, x.label) for x in found] == [(at % 3 == 0, None if at % 3 < 2 else at // 3) for at in range(6)]


def test_each_step_may_have_a_label():
    np.savez("a.npz", x=SEQUENCES, y=[[0, 1, 2], [3, 4, 5]])
    assert [x.label for x in read("a.npz", FRAME, has_state=True, labels="y")] == list(range(6))


def test_a_model_without_state_takes_no_sequences():
    np.save("a.npy", SEQUENCES)
    with pytest.raises(qpipe.UsageError, match=r"has shape \(2, 3, 4\)"):
        read("a.npy", FRAME)
    with pytest.raises(qpipe.UsageError, match="no state to reset"):
        read("a.npy", FRAME, sequences=True)


@pytest.mark.parametrize(
    ("stored", "taken", "shapes"),
    [
        ((2, 5), port(1, 8, tokens=1), [(1, 5)] * 2),
        ((5,), port(1, 8, tokens=1), [(1, 5)]),
        ((2, 5, 4), port(1, 8, 4, tokens=1), [(1, 5, 4)] * 2),
        ((3, 4), port(5, 4, batch=0), [(3, 4)]),
        ((12, 4), port(5, 4, batch=0), [(5, 4), (5, 4), (2, 4)]),
    ],
)
def test_a_size_that_varies_is_the_datas(stored, taken, shapes):
    np.save("a.npy", np.zeros(stored))
    assert [x.arrays[0].shape for x in read("a.npy", taken)] == shapes


def test_a_size_has_to_be_within_its_bounds_and_the_same_in_each_input():
    np.savez("a.npz", x=np.zeros((2, 9)), mask=np.zeros((2, 8)))
    with pytest.raises(qpipe.UsageError, match=r"so tokens is 9; .* takes 2 to 8"):
        read("a.npz", port(1, 8, tokens=1))
    with pytest.raises(qpipe.UsageError, match=r"tokens is 8 in .*, and 9 in"):
        read("a.npz", port(1, 10, tokens=1), port(1, 10, name="mask", tokens=1))


def test_a_series_keeps_tensors_of_any_sizes():
    samples = [(torch.rand(1, length), torch.tensor(length)) for length in (3, 3, 1, 0, 4, 4, 3)]
    series = Series.write(Path("series"), samples)
    assert all(
        torch.equal(*pair) for own, read in zip(samples, series, strict=True) for pair in zip(own, read, strict=True)
    )
    assert (series.varies(0), series.varies(1)) == (True, False)
    assert series.select([2, 4], [0]).stacked(9)[0].count_nonzero(-1).tolist() == [[1], [4]]


def sound(name, values=TONE, rate=16_000, **keys):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(name, values, rate, **{"format": "WAV"} | keys)


@pytest.mark.parametrize(
    "keys", [{}, {"subtype": "PCM_24", "format": "WAVEX"}, {"subtype": "FLOAT"}, {"subtype": "PCM_U8"}]
)
def test_sounds_in_class_folders(keys):
    sound("clips/yes/a.WAV", **keys)
    sound("clips/no/b.wav", TONE[:60], **keys)
    Path("clips/metadata.csv").write_text("file,speaker\n")
    short, whole = read("clips", port(1, 1, 100), labels="folders")
    assert (short.label, whole.label) == (0, 1)
    np.testing.assert_allclose(whole.arrays[0], TONE[None, None], atol=0.01)
    np.testing.assert_allclose(short.arrays[0][0, 0], [*TONE[:60], *[0] * 40], atol=0.01)


@pytest.mark.parametrize("shape", [(1, 2, 100), (1, 100, 2)])
def test_channels_go_where_the_input_has_them(shape):
    sound("a.wav", np.stack([TONE, -TONE], 1))
    (found,) = read("a.wav", port(*shape, dtype="int16"))
    np.testing.assert_allclose(
        np.moveaxis(found.arrays[0], shape.index(2), 0).reshape(2, 100), [TONE * 2**15, -TONE * 2**15], atol=2
    )


def test_a_long_sound_is_several_samples_or_a_sequence_and_a_length_may_vary():
    sound("clips/a.wav")
    assert [x.starts for x in read("clips", port(1, 30), sample_rate=16_000)] == [False] * 4
    assert [x.starts for x in read("clips", port(1, 30), has_state=True)] == [True, False, False, False]
    assert [x.arrays[0].shape for x in read("clips", port(1, 400, frames=1))] == [(1, 100)]


@pytest.mark.parametrize(
    ("save", "keys", "text"),
    [
        (
            lambda: sound("clips/b.wav", rate=44_100),
            {},
            "clips/b.wav has a rate of 44,100 Hz, and clips/a.wav has 16,000",
        ),
        (lambda: None, {"sample_rate": 8_000}, "16,000 Hz, and the model takes 8,000"),
        (lambda: sound("clips/a.wav", TONE[:50], 8_000), {}, 'has 50 frames at 8,000 Hz, and "x" takes 100'),
        (lambda: sound("clips/b.wav", np.zeros((100, 2))), {}, "clips/b.wav has 2 channels"),
        (lambda: sound("clips/b.wav", TONE[:0]), {}, "clips/b.wav holds no sound"),
        (lambda: Path("clips/b.wav").write_bytes(b"RIFF"), {}, "cannot read the sound clips/b.wav"),
    ],
)
def test_a_sound_that_does_not_fit(save, keys, text):
    sound("clips/a.wav")
    save()
    with pytest.raises(qpipe.UsageError) as error:
        read("clips", port(1, 100), **keys)
    assert text in error.value.message


def test_arrays_beside_the_sounds_that_they_came_from_are_the_samples():
    sound("clips/a.wav")
    np.save("clips/a.npy", SEQUENCES[0])
    assert len(read("clips", FRAME)) == 3


@pytest.mark.slow
def test_a_build_remembers_its_rate(cli):
    for index in range(4):
        sound(f"clips/{index}.wav", TONE * index / 3)
    model = "{source: 'torch.nn:Linear', args: {in_features: 100, out_features: 2}, inputs: [{shape: [1, 100]}]}"
    Path("model.yaml").write_text(f"{{qpipe: 1, model: {model}, data: {{calibration: clips}}, target: cortex-m4}}")
    assert "sounds at 16,000 Hz" in cli("build", "model.yaml").out
    sound("slow.wav", rate=8_000)
    assert cli("run", "model.yaml", "clips/1.wav").status == 0
    assert "8,000 Hz, and the model takes 16,000" in cli("run", "model.yaml", "slow.wav").err


@pytest.mark.parametrize("subtype", ["FLOAT", "DOUBLE", "PCM_24", "PCM_32"])
@pytest.mark.parametrize("dtype", ["int16", "int32"])
def test_an_integer_input_gets_codes_however_the_sound_is_stored(subtype, dtype):
    sound("a.wav", values := np.r_[TONE, -1, 1.01 if subtype == "FLOAT" else 0.99], subtype=subtype)
    (found,) = read("a.wav", port(1, 102, dtype=dtype))
    assert found.arrays[0].dtype == dtype
    np.testing.assert_allclose(found.arrays[0][0] / np.iinfo(dtype).max, values.clip(-1, 1), atol=1e-4)


def test_codes_that_were_saved_as_floats_are_refused():
    sound("a.wav", TONE * 30_000, subtype="FLOAT")
    with pytest.raises(qpipe.UsageError, match="where full scale is 1"):
        read("a.wav", port(1, 100, dtype="int16"))


@pytest.mark.parametrize(
    "keys", [{}, {"endian": "BIG"}, {"format": "RF64"}, {"format": "WAVEX", "subtype": "PCM_24"}, {"subtype": "FLOAT"}]
)
def test_a_sound_that_was_cut_short(keys):
    sound("a.wav", **keys)
    assert len(read("a.wav", port(1, 100))) == 1
    Path("a.wav").write_bytes(Path("a.wav").read_bytes()[:-12])
    with pytest.raises(qpipe.UsageError, match=r"a\.wav was cut short: it lacks 12 bytes"):
        read("a.wav", port(1, 100), sample_rate=16_000)


def test_a_sound_that_was_written_to_a_pipe_promises_no_length():
    sound("a.wav")
    raw = Path("a.wav").read_bytes()
    Path("a.wav").write_bytes(raw[:4] + b"\xff" * 4 + raw[8:40] + b"\xff" * 4 + raw[44:])
    np.testing.assert_allclose(read("a.wav", port(1, 100))[0].arrays[0][0], TONE, atol=1e-4)


@pytest.mark.parametrize(
    ("taken", "has_state", "labels"),
    [
        (port(1, 45), False, [0, 0, None]),
        (port(1, 60), False, [0, 0]),
        (port(1, 45), True, [None, None, 0]),
        (port(1, 60, frames=1), False, [0, 0]),
    ],
)
def test_a_long_sound_keeps_its_end(taken, has_state, labels):
    sound("clips/yes/a.wav")
    found = read("clips", taken, has_state=has_state, sample_rate=16_000, labels="folders")
    heard = np.concatenate([x.arrays[0][0] for x in found])
    np.testing.assert_allclose(heard, np.pad(TONE, (0, len(heard) - 100)), atol=1e-4)
    assert [x.label for x in found] == labels
