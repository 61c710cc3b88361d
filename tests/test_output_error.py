"""What one SQNR over a whole output hides is repaired, or else refused by name. These are whole builds."""

import numpy as np
import pytest
import torch

from tests.support import applied, decibels, finding, fired, run, slow, zoo

M4, M55, U55, U85, XNNPACK = "cortex-m4", "cortex-m55", "ethos-u55-128", "ethos-u85-256", "xnnpack"
STANDALONE = {"name": M4, "runtime": "standalone"}


def worst_column_db(report, model):
    """Of the shipped file against the module on new inputs, about each column's mean. Axis 1 has the columns."""
    samples = [x for (x,) in zoo("samples").like(f"uneven:{model}", 64, seed=3)]
    module, _ = getattr(zoo("uneven"), model)()
    with torch.no_grad():
        results = [y if isinstance(y := module(x), tuple) else (y,) for x in samples]
    worst = np.inf
    for column, got in zip(zip(*results, strict=True), run(report, [np.stack(samples)]), strict=True):
        wanted, got = (np.moveaxis(x, 2, 0).reshape(x.shape[2], -1).astype("f8") for x in (np.stack(column), got))
        worst = min(worst, *(10 * np.log10(wanted.var(1) / np.square(wanted - got).mean(1))))
    return worst


@pytest.mark.parametrize(
    ("model", "target"),
    [
        ("boxes_and_scores", M55),
        ("pressure_forecast", U55),
        slow("weather", XNNPACK),
        slow("weather", "tosa-1.0+int"),
        slow("position", M4),
        slow("joint_angles", U85),
        slow("landmarks", XNNPACK),
        slow("in_place_offset", M55),
        slow("detector", U55),
        slow("detector", M55),
        slow("depth_and_mask", "tosa-1.0+int+fp"),
        slow("two_outputs", U55),
        slow("rectified_forecast", M55),
        slow("pooled_boxes", STANDALONE),
        slow("split_boxes", M55),
        slow("boxes_that_are_read_again", M55),
    ],
)
def test_a_float_output_gets_its_offsets_and_scales(build, model, target):
    report = build(f"uneven:{model}", target)
    assert (report.findings, "output-scales" in applied(report)) == ([], True)
    assert worst_column_db(report, model) >= 24


@pytest.mark.slow
def test_the_repair_serves_a_layout_and_the_c_interface(build):
    interface = {"outputs": {"output": {"layout": "channels-last"}}}
    report = build("uneven:depth_and_mask", M55, interface=interface, outputs=["c-api"])
    assert (report.findings, "output-scales" in applied(report)) == ([], True)


@pytest.mark.parametrize(
    ("model", "keys", "message", "hint"),
    [
        ("boxes_and_scores", {"quantizer": {"io": "int8"}}, "the column output[:, ", "make the output float"),
        slow("pressure_forecast", {"quantizer": {"io": "int8"}}, "about its mean", "make the output float"),
        slow("landmarks", {"fixes": "none"}, "the column output[:, 40]", '"output-scales"'),
        slow("joint_angles", {"quantizer": {"io": "int8"}}, "the column output[:, 0:6]", "make the output float"),
        slow("rectified_forecast", {"quantizer": {"io": "int8"}}, "the column output[:, ", "make the output float"),
        slow("hidden_offset", {"quantizer": "a8w8"}, "the column output[:, ", "a16w8"),
    ],
)
def test_what_cannot_be_repaired_is_refused_by_name(build, model, keys, message, hint):
    report = build(f"uneven:{model}", U55, **keys)
    found = finding(report, "quantization-error")
    assert (report.passed, message in found.message, hint in found.hint) == (False, True, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", ["rare_probabilities", "dead_features", "deep_and_untrained", "deep_features", "deep_channels"]
)
def test_a_healthy_model_is_left_alone(build, model):
    report = build(f"uneven:{model}", M55)
    assert not report.findings
    assert "output-scales" not in applied(report)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["pressure_forecast", "boxes_and_scores"])
def test_auto_does_not_spend_what_an_offset_or_a_large_column_adds(build, model):
    report = build(f"uneven:{model}", U55, quantizer="auto", goal="flash")
    assert not report.findings
    assert worst_column_db(report, model) >= 12


@pytest.mark.parametrize(
    ("model", "target"),
    [
        ("float_front_end", M4),
        slow("float_front_end", U55),
        slow("float_front_end_after_moves", M55),
        slow("float_front_end_after_moves", XNNPACK),
        slow("float_layers_around_a_move", U55),
        slow("float_front_end_with_state", M4),
    ],
)
def test_a_float_layer_gets_its_float_input_unrounded(build, model, target):
    report = build(f"uneven:{model}", target, quantizer={"overrides": [{"module": "front*", "scheme": "float"}]})
    assert not fired(report)
    assert worst_column_db(report, model) >= 24


@pytest.mark.slow
def test_check_finds_a_lost_column_in_a_file_from_elsewhere(build, cli):
    model, off = "uneven:boxes_and_scores", {"quantization-error": "off"}
    report = build(model, XNNPACK, fixes="none", checks=off)
    samples = torch.stack([x for (x,) in zoo("samples").like(model, 16, seed=3)])
    np.savez("data.npz", input_0=samples, expected_0=zoo("uneven").boxes_and_scores()[0](samples).detach())
    result = cli("check", report.pte.path, "--target", XNNPACK, "--data", "data.npz")
    assert (result.status, "the column [:, " in result.out + result.err) == (1, True)


@pytest.mark.slow
def test_the_repair_serves_methods_and_state(build):
    inputs = {"inputs": [{"shape": [1, 8]}], "data": {"calibration": "random"}}
    report = build("uneven:smoothed_forecast", M55, methods={"now": inputs})
    assert (report.passed, fired(report) - {"calibration-data"}) == (True, set())
    assert "output-scales" in applied(report)


@pytest.mark.parametrize("target", [M55, slow(XNNPACK)])
def test_readings_in_their_own_units_are_normalised_before_they_are_rounded(build, target):
    module, _ = zoo("uneven").sensors()
    known, new = module.mean + module.std * torch.randn(2, 64, 1, 8, generator=torch.manual_seed(0))
    np.save("readings.npy", known)
    report = build("uneven:sensors", target, data={"calibration": "readings.npy"})
    assert (report.passed, "input-offset" in applied(report)) == (True, True)
    assert decibels(module(new).detach(), *run(report, [new.numpy()])) >= 24


def test_without_that_the_offset_takes_the_range(build):
    module, _ = zoo("uneven").sensors()
    np.save("readings.npy", module.mean + module.std * torch.randn(64, 1, 8, generator=torch.manual_seed(0)))
    report = build("uneven:sensors", M55, data={"calibration": "readings.npy"}, fixes={"disable": ["input-offset"]})
    assert "quantization-error" in fired(report)
