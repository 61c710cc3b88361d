"""A model that begins at raw sound is built and verified whole."""

import pytest

from tests.listening import listening, on_new_sounds, worst_loud_band
from tests.standalone.support import M0, M4, M55, standalone
from tests.support import applied, decibels, fired

pytestmark = pytest.mark.slow

U55 = "ethos-u55-128"


@pytest.mark.parametrize("target", [M4, U55, *map(standalone, (M0, M4, M55, U55))], ids=str)
def test_a_stream_of_pcm_gives_pytorchs_features_and_scores(target):
    report = listening("streaming", target)
    assert not report.findings
    (scores, features), (shipped_scores, shipped_features) = on_new_sounds(report, "streaming")
    assert worst_loud_band(features, shipped_features, -1) < 1e-3
    assert decibels(scores, shipped_scores) > 24


@pytest.mark.parametrize("target", [M0, standalone(M0)], ids=str)
def test_a_clip_keeps_its_features_even_as_codes(target):
    report = listening("spotter", target, {"length": 640}, interface={"outputs": {"output_1": {"dtype": "int8"}}})
    assert not report.findings
    (scores, features), (shipped_scores, shipped_features) = on_new_sounds(report, "spotter", length=640)
    assert worst_loud_band(features, shipped_features, -2) < 0.1
    assert decibels(scores, shipped_scores) > 24


@pytest.mark.parametrize(("name", "args"), [("one_frame", None), ("streaming", {"has_network": False})])
def test_a_frame_fits_its_budget_on_the_m4(name, args):
    budget = {"instructions": 40_000, "flash": 12_000, "total_ram": 5_000}
    assert not listening(name, standalone(M4), args, checks={"budget": budget}).findings
    assert "budget" in fired(
        listening(name, standalone(M4), args, checks={"budget": budget}, fixes={"disable": ["spectrogram"]})
    )


def test_a_clip_needs_little_ram_besides_its_samples():
    report = listening("emphasized", standalone(M4))
    assert report.passed and report.metrics["total_ram_bytes"] < 2 * 1600 + 4 * 512 + 512


@pytest.mark.parametrize(
    ("name", "target"),
    [("mfcc", M55), ("filtered", U55), ("streaming_pcm", U55), ("denoiser", standalone(M4)), ("mfcc", "portable")],
    ids=str,
)
def test_other_front_ends_build_right(name, target):
    report = listening(name, target)
    assert not report.findings
    assert decibels(*(x[0] for x in on_new_sounds(report, name))) > 24


def test_a_model_of_floats_can_take_pcm():
    report = listening("mfcc", standalone(M4), interface={"inputs": {"x": {"dtype": "int16"}}})
    assert not report.findings and "spectrogram-of-codes" in applied(report)
    assert report.inputs[0].scale == 1 / 32768
    assert decibels(*(x[0] for x in on_new_sounds(report, "mfcc"))) > 80


def test_a_dft_layer_takes_no_flash_for_its_weights():
    report = listening("convolved", standalone(M4))
    assert not report.findings and report.metrics["flash_bytes"] < 10_000


def test_the_energies_of_learned_filters_need_the_repair(build):
    assert not build("sounds:log_power", U55).findings
    assert "quantization-error" in fired(build("sounds:log_power", U55, fixes={"disable": ["dynamic-range"]}))
