"""Checks fewer bits, recovery and `scheme: auto` in whole builds."""

import json
from pathlib import Path

import pytest
import yaml

import qpipe
from qpipe import UsageError
from qpipe.report.views import terminal
from tests.support import applied, finding, fired, rerun, slow, sqnr_on_new_inputs

M55, U55 = "cortex-m55", "ethos-u55-128"
MODEL = "delicate:uneven_layers"


def test_a_build_that_stops_at_the_quantized_graph_shows_its_top_1(digits):
    report = qpipe.build(digits, set=["quantizer.weight_bits=2", "quantizer.recover=off"])
    assert report.pte is None
    assert f"{report.metrics['quantized_top1']:.4f} as a quantized graph" in terminal.summary(report).plain


@pytest.mark.slow
def test_recovery_gains_on_a_trained_model_and_says_so(digits):
    nearest, recovered = (
        qpipe.build(digits, set=["quantizer.weight_bits=3", f"quantizer.recover={x}"]) for x in ("off", "auto")
    )
    assert (nearest.passed, recovered.passed) == (False, True)
    assert recovered.metrics["sqnr_db"] > nearest.metrics["quantized_sqnr_db"] + 6
    assert recovered.pte.bytes < qpipe.build(digits).pte.bytes
    assert "weights: try quantizer: {recover: on}" in finding(nearest, "accuracy").hint
    assert "calibration samples held out" in terminal.summary(recovered).plain


@pytest.mark.parametrize(
    ("target", "quantizer", "message"),
    [
        (M55, {"weight_bits": 4}, "stores every weight in 8 bits"),
        (U55, {"weight_bits": 1}, "2"),
        (U55, {"overrides": [{"op": "add", "weight_bits": 4}]}, "matches no quantized convolution or linear layer"),
        (U55, {"overrides": [{"call": "linear_7", "scheme": "float"}]}, "matches nothing"),
    ],
)
def test_what_cannot_be_honoured_is_an_error(build, target, quantizer, message):
    with pytest.raises(UsageError, match=message):
        build(MODEL, target, quantizer=quantizer)


@pytest.mark.slow
def test_the_choice_for_a_goal_is_printed_plotted_planned_and_pinned(spec, cli, browser):
    file = spec(MODEL, U55, quantizer="auto", goal="flash", outputs=["html"])
    first = qpipe.build(file, lock=True)
    bits = {rule.module: rule.weight_bits for rule in first.precision.chosen.overrides}
    assert not first.findings
    assert bits["wide"] < bits.get("narrow", 8)
    assert sqnr_on_new_inputs(first, MODEL) > 19
    assert f"the evaluation data judged {first.precision.consultations} of" in terminal.summary(first).plain
    assert {"quantize", "lower", "serialize"} <= set(rerun(first))
    assert browser("build/model/report.html").locator("#plot circle").count() == len(first.precision.attempts)
    assert all(stage["cached"] for stage in cli("plan", file, "--json").json["stages"])

    assert json.loads(Path("model.lock").read_text())["precision"] == first.precision.chosen.model_dump()
    locked = qpipe.build(file, locked=True)
    assert (locked.precision.attempts, locked.pte.sha256) == ([], first.pte.sha256)
    printed = yaml.safe_load(cli("build", file).out.partition("builds the same:")[2].partition("\n\n")[0])
    assert qpipe.build(spec(MODEL, U55, goal="flash", **printed)).pte.sha256 == first.pte.sha256


@pytest.mark.slow
def test_without_a_goal_it_takes_the_most_accurate_that_fits_or_shows_the_nearest_misses(build):
    uniform = build(MODEL, U55, quantizer={"weight_bits": 5})
    limit = uniform.pte.bytes
    fitting = build(MODEL, U55, quantizer="auto", checks={"budget": {"pte": limit}})
    assert fitting.passed
    assert fitting.metrics["sqnr_db"] > uniform.metrics["sqnr_db"] + 1

    checks = {"budget": {"pte": limit}, "quantization-error": {"error_db": 34, "warning_db": 34}}
    failed = build(MODEL, U55, quantizer="auto", checks=checks)
    too_large, too_coarse = failed.precision.too_large, failed.precision.too_coarse
    assert not failed.passed
    assert too_coarse.pte_bytes <= limit < too_large.pte_bytes
    assert too_coarse.fidelity.sqnr_db < 34 < too_large.fidelity.sqnr_db
    assert f"{too_large.pte_bytes:,} bytes" in finding(failed, "quantization-error").hint

    checks["quantization-error"] = {"error_db": 10, "warning_db": 45}
    warned = build(MODEL, U55, quantizer="auto", goal="flash", checks=checks)
    assert (warned.passed, fired(warned)) == (True, {"quantization-error"})


@pytest.mark.parametrize("target", [slow(U55), slow("tosa-1.0+int")])
def test_it_gives_16_bits_to_the_tensor_that_needs_them(build, target):
    model, fixes = "delicate:faint_signal", {"disable": ["equalization"]}
    narrow = build(model, target, quantizer="a8w8", fixes=fixes)
    assert "activations: try quantizer: {scheme: a16w8}" in finding(narrow, "quantization-error").hint
    report = build(model, target, quantizer="auto", fixes=fixes)
    assert not report.findings
    assert report.precision.chosen.overrides[0].module == "2"
    assert sqnr_on_new_inputs(report, model) > 30


@pytest.mark.slow
def test_a8w4_gives_a_transposed_convolution_its_scales_by_output_channel(build):
    assert not build("delicate:upsampler", "ethos-u85-256", quantizer="a8w4").findings


def test_a_target_with_one_scheme_has_nothing_to_choose(build):
    report = build(quantizer="auto")
    assert (report.precision.attempts, report.pte.sha256) == ([], build().pte.sha256)


@pytest.mark.slow
def test_refinements_lower_to_integers_and_gain(build):
    model, names = "delicate:sparse_classifier", {"clamped-range", "pool-range", "channel-scales"}
    refined = build(model, M55)
    assert (refined.findings, names - applied(refined)) == ([], set())
    plain = build(model, M55, fixes={"disable": sorted(names)}, checks={"quantization-error": "warning"})
    assert refined.metrics["sqnr_db"] > plain.metrics["sqnr_db"] + 6
