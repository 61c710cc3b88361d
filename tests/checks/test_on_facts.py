"""Each check, on the stored facts of a real build or on an edit of them. The snapshots hold what users read."""

import pytest

from qpipe import checks
from qpipe.facts.model import CalibrationFacts, Drift, EvaluationFacts, QuantizeFacts
from qpipe.facts.numerics import ConfirmFacts, MeasureFacts, RunFacts, RunnerFacts
from qpipe.facts.program import ProgramFacts
from tests.checks.stored import FAULTY, HEALTHY, Stored
from tests.support import fired, status


def scored(stored, in_float, quantized, shipped):
    stored.change(MeasureFacts, metric="top1", samples=200, float_score=in_float, quantized_score=quantized)
    return stored.change(RunFacts, samples=200, score=shipped)


def with_spread(stored, kind, **fields):
    return stored.change(kind, inputs=[stored.evidence[kind].inputs[0].model_copy(update=fields)])


def test_every_check_passes_on_some_healthy_build():
    budget = {"budget": {"pte": "64k", "ram": "64k"}}
    verdicts = [scored(Stored(name, checks=budget), 0.9, 0.9, 0.9).verdict() for name in HEALTHY]
    outcomes = [outcome for verdict in verdicts for outcome in verdict.checks]
    assert not any(verdict.findings for verdict in verdicts)
    assert {x.name for x in outcomes if x.status == "passed"} == set(checks.registry()) - {"output-mismatch"}
    assert all(x.reason for x in outcomes if x.status == "skipped")


@pytest.mark.parametrize("name", FAULTY)
def test_a_real_fault(name, snapshot):
    assert Stored(name).verdict().findings
    assert Stored(name).text() == snapshot


def test_severity_and_strict():
    assert Stored("float_narrow").verdict().passed
    assert not Stored("float_narrow").verdict(strict=True).passed
    assert fired(Stored("float_narrow", checks={"cpu-fallback": "error"}).verdict(), "error") == {"cpu-fallback"}
    assert status(Stored("float_narrow", checks={"float-island": "off"}).verdict(), "float-island") == "skipped"


def test_the_hint_of_a_fallback_works():
    assert "checks: {cpu-fallback: {allow: [narrow]}}" in Stored("float_narrow").text()
    assert not Stored("float_narrow", checks={"cpu-fallback": {"allow": ["narrow"]}}).text("cpu-fallback")


@pytest.mark.parametrize(
    "spread",
    [
        {"low": 0, "high": 0},
        {"varies": False},
        {"low": -0.04, "high": 0.04, "std": 0.01},
        {"low": 0, "high": 255, "std": 70, "whole_numbers": True},
        {"first_not_finite": 5},
    ],
    ids=["zero", "one sample", "narrow", "bytes", "nan"],
)
def test_unfit_calibration_data(spread, snapshot):
    assert with_spread(Stored("npu"), CalibrationFacts, **spread).text() == snapshot


def test_raw_pixels_in_both_sets(snapshot):
    stored, pixels = Stored("npu"), {"low": 0, "high": 255, "std": 70, "whole_numbers": True}
    assert with_spread(with_spread(stored, CalibrationFacts, **pixels), EvaluationFacts, **pixels).text() == snapshot


def test_random_calibration_data(snapshot):
    assert Stored("npu").change(CalibrationFacts, random=True).text() == snapshot


@pytest.mark.parametrize(("key", "field"), [("pte", "bytes"), ("ram", "ram_bytes"), ("npu_cycles", "npu_cycles")])
def test_budget_holds_to_the_byte(key, field, snapshot):
    used = getattr(Stored("npu").evidence[ProgramFacts], field)
    assert status(Stored("npu", checks={"budget": {key: used}}).verdict(), "budget") == "passed"
    assert Stored("npu", checks={"budget": {key: used - 1}}).text() == snapshot


def test_a_budget_of_cycles_needs_an_estimate():
    assert status(Stored("kernels", checks={"budget": {"npu_cycles": 1}}).verdict(), "budget") == "skipped"


def test_accuracy(snapshot):
    assert not scored(Stored("npu"), 0.9, 0.9, 0.89).text()
    assert scored(Stored("npu"), 0.9, 0.9, 0.885).text() == snapshot


def test_accuracy_that_holds_makes_a_warning_of_the_quantization_error():
    strict = {"quantization-error": {"warning_db": 90, "error_db": 90}}
    assert fired(scored(Stored("npu", checks=strict), 0.9, 0.9, 0.9).verdict(), "warning") == {"quantization-error"}
    assert fired(scored(Stored("npu", checks=strict), 0.9, 0.8, 0.9).verdict(), "error") == {"quantization-error"}


def test_a_board_that_disagrees(snapshot):
    stored = scored(Stored("npu"), 0.9, 0.9, 0.9)
    wrong = Stored("lost_relu").evidence[RunFacts].outputs
    stored.evidence.add(RunnerFacts(engines=["board"], samples=8, outputs=wrong, score=0.5, float_score=1))
    assert stored.text() == snapshot


def test_bytes_that_are_not_what_was_evaluated(snapshot):
    assert Stored("npu").change(ConfirmFacts, failure="two runs gave different outputs").text() == snapshot


@pytest.mark.parametrize(("exact", "sqnr", "fires"), [(True, 79, True), (False, 79, False), (False, 39, True)])
def test_a_fix_is_held_to_what_it_claims(exact, sqnr, fires):
    stored = Stored("npu").change(QuantizeFacts, drifts=[Drift(fix="mine", exact=exact, sqnr_db=sqnr)])
    assert ('the fix "mine" changed' in stored.text("export-mismatch")) == fires


@pytest.mark.parametrize("edit", [{"dtype": "int8"}, {"shape": [8, 1]}, None], ids=["type", "shape", "count"])
def test_io_contract(edit, snapshot):
    stored = Stored("npu")
    outputs = [stored.main.outputs[0].model_copy(update=edit)] if edit else []
    assert stored.change_main(outputs=outputs).text("io-contract") == snapshot


def test_a_kernel_that_the_firmware_lacks(snapshot):
    assert Stored("npu", checks={"missing-kernels": {"available": "cortex_m::quantize_per_tensor"}}).text() == snapshot
    assert not Stored("npu", checks={"missing-kernels": {"available": "cortex_m::*"}}).text()
