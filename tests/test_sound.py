"""A model that begins at raw sound is built and verified whole."""

from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import qpipe
from tests.standalone.support import M0, M4, M55, standalone
from tests.support import ZOO, applied, decibels, fired, run, zoo

pytestmark = pytest.mark.slow

U55 = "ethos-u55-128"


@pytest.fixture
def listening():
    def with_sounds(name, target, args=None, **keys):
        def data(count, seed):
            arguments = {"model": f"sounds:{name}", "count": count, "seed": seed, "args": args}
            return {"source": f"{ZOO}/sounds.py:sounds", "args": arguments}

        model = {"source": f"{ZOO}/sounds.py:{name}", "args": args or {}, "hermetic": True}
        sets = {"calibration": data(32, 1), "evaluation": data(12, 2)}
        Path("model.yaml").write_text(
            yaml.safe_dump({"qpipe": 1, "model": model, "data": sets, "target": target} | keys)
        )
        return qpipe.build("model.yaml")

    return with_sounds


def on_new_sounds(report, name, **args):
    """Gives each output of the module itself, and of the shipped program."""
    module, _ = getattr(zoo("sounds"), name)(**args)
    sounds = [x for (x,) in zoo("sounds").sounds(f"sounds:{name}", 40, 3, args)]
    with torch.no_grad():
        results = [torch.utils._pytree.tree_leaves(module(x)) for x in sounds]
    return [np.stack(column) for column in zip(*results, strict=True)], run(report, [np.stack(sounds)])


def worst_loud_band(wanted, got, axis):
    return np.abs(got - wanted)[wanted >= wanted.max(axis, keepdims=True) - np.log(1e6)].max()


@pytest.mark.parametrize("target", [M4, U55, *map(standalone, (M0, M4, M55, U55))], ids=str)
def test_a_stream_of_pcm_gives_pytorchs_features_and_scores(listening, target):
    report = listening("streaming", target)
    assert not report.findings
    (scores, features), (shipped_scores, shipped_features) = on_new_sounds(report, "streaming")
    assert worst_loud_band(features, shipped_features, -1) < 1e-3
    assert decibels(scores, shipped_scores) > 24


@pytest.mark.parametrize("target", [M0, standalone(M0)], ids=str)
def test_a_clip_keeps_its_features_even_as_codes(listening, target):
    report = listening("spotter", target, {"length": 640}, interface={"outputs": {"output_1": {"dtype": "int8"}}})
    assert not report.findings
    (scores, features), (shipped_scores, shipped_features) = on_new_sounds(report, "spotter", length=640)
    assert worst_loud_band(features, shipped_features, -2) < 0.1
    assert decibels(scores, shipped_scores) > 24


@pytest.mark.parametrize(("name", "args"), [("one_frame", None), ("streaming", {"has_network": False})])
def test_a_frame_fits_its_budget_on_the_m4(listening, name, args):
    budget = {"instructions": 40_000, "flash": 12_000, "total_ram": 5_000}
    assert not listening(name, standalone(M4), args, checks={"budget": budget}).findings
    assert "budget" in fired(
        listening(name, standalone(M4), args, checks={"budget": budget}, fixes={"disable": ["spectrogram"]})
    )


def test_a_clip_needs_little_ram_besides_its_samples(listening):
    report = listening("emphasized", standalone(M4))
    assert report.passed and report.metrics["total_ram_bytes"] < 2 * 1600 + 4 * 512 + 512


@pytest.mark.parametrize(
    ("name", "target"),
    [("mfcc", M55), ("filtered", U55), ("streaming_pcm", U55), ("denoiser", standalone(M4)), ("mfcc", "portable")],
    ids=str,
)
def test_other_front_ends_build_right(listening, name, target):
    report = listening(name, target)
    assert not report.findings
    assert decibels(*(x[0] for x in on_new_sounds(report, name))) > 24


def test_a_model_of_floats_can_take_pcm(listening):
    report = listening("mfcc", standalone(M4), interface={"inputs": {"x": {"dtype": "int16"}}})
    assert not report.findings and "spectrogram-of-codes" in applied(report)
    assert report.inputs[0].scale == 1 / 32768
    assert decibels(*(x[0] for x in on_new_sounds(report, "mfcc"))) > 80


def test_a_dft_layer_takes_no_flash_for_its_weights(listening):
    report = listening("convolved", standalone(M4))
    assert not report.findings and report.metrics["flash_bytes"] < 10_000


def test_the_energies_of_learned_filters_need_the_repair(build):
    assert not build("sounds:log_power", U55).findings
    assert "quantization-error" in fired(build("sounds:log_power", U55, fixes={"disable": ["dynamic-range"]}))
