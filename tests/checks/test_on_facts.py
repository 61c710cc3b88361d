"""Each check, on the stored facts of a real build or on an edit of them. The snapshots hold what users read."""

import pytest

from qpipe import checks
from qpipe.facts import Origin
from qpipe.facts.model import (
    CalibrationFacts,
    Drift,
    EvaluationFacts,
    ExportFacts,
    Island,
    LowerFacts,
    QuantizeFacts,
    Reading,
)
from qpipe.facts.numerics import (
    BaselineFacts,
    Clipping,
    ConfirmFacts,
    MeasureFacts,
    NotFinite,
    RunFacts,
    RunnerFacts,
    Score,
    Stretch,
)
from qpipe.facts.precision import Fidelity, RecoveryFacts
from qpipe.facts.program import ProgramFacts
from tests.checks.stored import FAULTY, HEALTHY, Stored
from tests.support import fired, status


def scored(stored, in_float, quantized, shipped, samples=200, **fields):
    score = Score(**{"metric": "top1", "value": in_float, "chance": 0.1, "spread": 0.02, "without": [0.1]} | fields)
    stored.change(BaselineFacts, samples=samples, score=score)
    stored.change(MeasureFacts, metric=score.metric, samples=samples, float_score=in_float, quantized_score=quantized)
    return stored.change(RunFacts, samples=samples, score=shipped)


def with_output(stored, **fields):
    return stored.change(RunFacts, outputs=[stored.evidence[RunFacts].outputs[0].model_copy(update=fields)])


def with_spread(stored, kind, **fields):
    return stored.change(kind, inputs=[stored.evidence[kind].inputs[0].model_copy(update=fields)])


def test_every_check_passes_on_some_healthy_build():
    budget = {"budget": {"pte": "64k", "ram": "64k"}}
    verdicts = [scored(Stored(name, checks=budget), 0.9, 0.9, 0.9).verdict() for name in HEALTHY]
    outcomes = [outcome for verdict in verdicts for outcome in verdict.checks]
    assert not any(verdict.findings for verdict in verdicts)
    skipped = {"output-mismatch", "board-mismatch"}
    assert {x.name for x in outcomes if x.status == "passed"} == set(checks.registry()) - skipped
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
    assert status(Stored("npu", checks={"budget": {"total_ram": "1MiB", key: used}}).verdict(), "budget") == "passed"
    assert Stored("npu", checks={"budget": {key: used - 1}}).text() == snapshot


def test_the_total_ram_holds_to_the_byte(snapshot):
    stored = Stored("npu")
    total = stored.evidence[ProgramFacts].total_ram_bytes(stored.evidence.target)
    assert status(Stored("npu", checks={"budget": {"total_ram": total}}).verdict(), "budget") == "passed"
    assert Stored("npu", checks={"budget": {"total_ram": total - 1}}).text() == snapshot


def test_a_budget_of_ram_that_only_the_tensors_meet_is_a_warning(snapshot):
    tensors = Stored("npu").evidence[ProgramFacts].ram_bytes
    stored = Stored("npu", checks={"budget": {"ram": tensors}})
    assert stored.text() == snapshot
    assert (stored.verdict().passed, stored.verdict(strict=True).passed) == (True, False)
    assert not Stored("npu", checks={"budget": {"ram": tensors, "total_ram": "1MiB"}}).text()


@pytest.mark.parametrize("allowed", [False, True])
def test_an_output_that_looks_like_state_is_a_warning_that_the_spec_can_dismiss(allowed):
    stored = Stored("npu", checks={"state": {"allow_untied": allowed}})
    model = stored.evidence[ExportFacts]
    stored.change(ExportFacts, untied={model.outputs[0].label: model.inputs[0].label})
    assert (stored.verdict().passed, stored.verdict(strict=True).passed) == (True, allowed)
    assert ("checks: {state: {allow_untied: true}}" in stored.text()) != allowed


@pytest.mark.parametrize(
    ("target", "in_ram"),
    [
        ("ethos-u55-128", False),
        ({"name": "ethos-u55-128", "memory_mode": "sram_only"}, True),
        ("ethos-u65-256", False),
        ("ethos-u85-128", True),
        ({"name": "ethos-u85-128", "memory_mode": "Dedicated_Sram_256KB"}, False),
    ],
)
def test_the_total_counts_the_program_where_the_memory_mode_keeps_it_in_ram(target, in_ram):
    evidence = Stored("npu", target=target).evidence
    program = evidence[ProgramFacts]
    rest = program.total_ram_bytes(evidence.target) - program.ram_bytes - program.runtime_ram_bytes
    assert rest == (program.bytes if in_ram else 0)


def test_a_total_that_leaves_out_a_heap_is_not_called_met():
    verdict = Stored("unset_state", checks={"budget": {"total_ram": "1MiB"}}).verdict()
    assert status(verdict, "budget") == "skipped"


def test_a_budget_of_cycles_needs_an_estimate():
    assert status(Stored("kernels", checks={"budget": {"npu_cycles": 1}}).verdict(), "budget") == "skipped"


def test_accuracy(snapshot):
    assert not scored(Stored("npu"), 0.9, 0.9, 0.89).text()
    assert scored(Stored("npu"), 0.9, 0.9, 0.885).text() == snapshot


def test_accuracy_that_holds_makes_a_warning_of_the_quantization_error():
    strict = {"quantization-error": {"warning_db": 90, "error_db": 90}}
    assert fired(scored(Stored("npu", checks=strict), 0.9, 0.9, 0.9).verdict(), "warning") == {"quantization-error"}
    assert fired(scored(Stored("npu", checks=strict), 0.9, 0.8, 0.9).verdict(), "error") == {"quantization-error"}


@pytest.mark.parametrize(
    ("score", "fields"),
    [(1, {"samples": 49}), (0.12, {}), (0.9, {"without": [0.9]})],
    ids=["few samples", "wrong labels", "an output that is not read"],
)
def test_accuracy_that_shows_nothing_excuses_nothing(score, fields):
    stored = Stored("npu", checks={"quantization-error": {"warning_db": 90, "error_db": 90}})
    assert fired(scored(stored, score, score, score, **fields).verdict(), "error") == {"quantization-error"}


def test_the_least_accuracy(snapshot):
    def least(value, **keys):
        return Stored("npu", checks={"accuracy": {"min": value}}, **keys)

    assert not scored(least(0.9), 0.9, 0.9, 0.9).text()
    assert scored(least(0.91), 0.9, 0.9, 0.9).text() == snapshot
    assert "of the quantized graph is 0.9000" in scored(least(0.91, verify="off"), 0.9, 0.9, 0.9).text()
    assert "there are no labels" in least(0.5).text()


def test_a_model_that_came_quantized_is_not_called_float():
    text = scored(Stored("npu"), 0.9, 0.9, 0.8).change(ExportFacts, quantized=True).text()
    assert "against 0.9000 for the quantized model that was given" in text


def test_a_float_model_that_does_not_work(snapshot):
    nan = NotFinite(tensor="the result of log", value="NaN", role="evaluation", sample=3)
    assert Stored("npu").change(BaselineFacts, not_finite=nan).text() == snapshot
    assert Stored("npu").change(BaselineFacts, constant=["output"]).text() == snapshot
    assert scored(Stored("npu"), 0.19, 0.19, 0.19).text() == snapshot


@pytest.mark.parametrize(("classes", "warns"), [("abcdefg", True), ("abcdefgh", False), ("013", False)])
def test_a_class_that_is_missing_from_the_names(classes, warns):
    stored = scored(Stored("npu"), 0.9, 0.9, 0.9).change(EvaluationFacts, reading=Reading(classes=list(classes)))
    assert ("the labels name" in stored.text()) == warns


@pytest.mark.parametrize(
    ("score", "fields", "warns"),
    [
        (0.21, {}, False),
        (0.12, {"chance": 0.001, "spread": 0.002}, False),
        (0.55, {"chance": 0.5, "spread": 0.035}, True),
        (0.7, {"chance": 0.5, "spread": 0.035}, False),
        (0, {"samples": 2}, False),
        (0.8, {"chance": 0.8, "spread": 0}, False),
        (-3, {"metric": "error", "chance": -3.1, "spread": 0.1}, True),
        (-1, {"metric": "error", "chance": -3.1, "spread": 0.1}, False),
    ],
    ids=["weak", "many classes", "coin", "two classes", "two samples", "one class", "own metric", "own and good"],
)
def test_chance(score, fields, warns):
    assert bool(scored(Stored("npu"), score, score, score, **fields).text("float-model")) == warns


@pytest.mark.parametrize(
    ("allowance", "sqnr", "outcome", "severities"),
    [
        (0.2, 15, "passed", []),
        (0.3, 25, "skipped", []),
        (0.3, 15, "failed", ["warning"]),
        (0.9, 7, "failed", ["error"]),
    ],
)
def test_rounding_that_is_too_large_to_judge_by(allowance, sqnr, outcome, severities):
    verdict = with_output(Stored("npu"), allowance=allowance, quantized_sqnr_db=sqnr).verdict()
    assert (status(verdict, "lowering-mismatch"), [x.severity for x in verdict.findings]) == (outcome, severities)
    assert outcome == "passed" or "rounding is too large" in verdict.model_dump_json()


@pytest.mark.parametrize(("size", "warns"), [(2, False), (200, True)])
def test_stored_bytes_are_suspect_only_if_they_overdrive_the_model(size, warns):
    stored = Stored("npu").change(ExportFacts, example_peaks=None).change(BaselineFacts, first_layer_size=size)
    for kind in (CalibrationFacts, EvaluationFacts):
        with_spread(stored, kind, low=0, high=255, std=70, stored_dtype="uint8")
    assert ("seems to take 0-1" in stored.text()) == warns


def test_only_the_first_tensor_to_clip_is_named(snapshot):
    first = Clipping(origin=None, tensor='input "x"', share=0.4, range=(-1, 1), seen=(-3, 3))
    later = [first.model_copy(update={"tensor": f"layer {at}", "upstream_share": 0.4}) for at in range(9)]
    assert Stored("npu").change(MeasureFacts, clipping=[first, *later]).text() == snapshot


def test_findings_that_differ_only_in_their_places_are_one(snapshot):
    places = [Origin(node=f"n{at}", op="narrow", module=f"blocks.{at}", file="model.py", line=7) for at in range(10)]
    stored = Stored("npu").change(QuantizeFacts, islands=[Island(origin=place, op="narrow") for place in places])
    assert [[x.origin, *x.also] for x in stored.verdict().findings] == [places]
    assert stored.text() == snapshot


@pytest.mark.parametrize(("last", "sqnr", "warns"), [(1000, 15, True), (1000, 25, False), (103, 15, False)])
def test_error_that_gathers_along_a_sequence(last, sqnr, warns):
    growth = [Stretch(first=1, last=10, sqnr_db=40), Stretch(first=101, last=last, sqnr_db=sqnr)]
    assert ("in steps 101 to" in Stored("state").change(RunFacts, growth=growth).text("quantization-error")) == warns


def test_a_reset_that_leaves_something_behind(snapshot):
    assert Stored("state").change(RunFacts, unrepeated=["reset"]).text() == snapshot


def test_state_that_another_method_overwrites():
    stored = Stored("state")
    (kept,), healthy = stored.main.state, Stored("kernels").main
    second = healthy.model_copy(update={"name": "second", "arenas": [0, 1 << 20]})
    stored.change(ProgramFacts, methods=[stored.main, second])
    assert f"a mutable buffer ({kept} at offset {kept.offset}) has to outlast the call" in stored.text("memory-plan")


def test_an_output_with_another_scale_than_the_input_that_it_feeds():
    stored = Stored("state")
    lowered = stored.evidence[LowerFacts]
    outputs = [lowered.outputs[0].model_copy(update={"feeds": lowered.inputs[0].name, "scale": 0.5})]
    stored.change(ExportFacts, outputs=outputs).change(LowerFacts, outputs=outputs)
    assert "has another encoding" in stored.text("io-contract")


def test_sounds_of_two_rates(snapshot):
    stored = Stored("npu").change(CalibrationFacts, reading=Reading(sample_rate=16_000))
    assert not stored.change(EvaluationFacts, reading=Reading(sample_rate=16_000)).text()
    assert stored.change(EvaluationFacts, reading=Reading(sample_rate=8_000)).text() == snapshot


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


RECOVERED = RecoveryFacts(layers=1, recovered=Fidelity(samples=8, outputs_db=[9]))


@pytest.mark.parametrize(
    ("quantizer", "weights_share", "recovery", "advice"),
    [
        ("a8w8", 0.1, None, "activations: try quantizer: {scheme: a16w8}"),
        ("a8w4", 0.1, RECOVERED, "activations: try quantizer: {scheme: a16w8, weight_bits: 4}"),
        ("a16w8", 0.1, None, "activations: see the overrides"),
        ("a8w4", 0.9, None, "weights: try quantizer: {recover: on}"),
        ("a8w4", 0.9, RECOVERED, "weights: try quantizer: {weight_bits: 6}"),
        ({"scheme": "a16w8", "weight_bits": 4}, 0.9, RECOVERED, "weights: try quantizer: {weight_bits: 6}"),
        ({"per_channel": False}, 0.9, RECOVERED, "weights: try `per_channel: true`"),
    ],
)
def test_a_hint_fits_the_cause_and_repeats_no_setting(quantizer, weights_share, recovery, advice):
    stored = Stored("npu", quantizer=quantizer)
    coarse = stored.evidence[MeasureFacts].outputs[0].model_copy(update={"sqnr_db": 9})
    stored.change(MeasureFacts, outputs=[coarse], weights_share=weights_share)
    if recovery:
        stored.evidence.add(recovery)
    assert advice in stored.text("quantization-error")


def test_without_evaluation_data_recovered_weights_are_judged_on_the_samples_held_out():
    stored = Stored("npu")
    stored.evidence.add(RECOVERED)
    assert not stored.text("quantization-error")
    assert "only 9.0 dB" in stored.change(MeasureFacts, held_out=False).text("quantization-error")


@pytest.mark.parametrize(
    ("shape", "variation_db", "severities"),
    [([1, 8], 19, ["warning"]), ([1, 8, 8], 19, ["warning"]), ([1, 1000], 19, []), ([1, 1000], 9, ["error"])],
)
def test_an_offset_draws_no_warning_in_a_long_row_of_scores(shape, variation_db, severities):
    stored = Stored("npu")
    (port,), (output,) = stored.evidence[ExportFacts].outputs, stored.evidence[MeasureFacts].outputs
    stored.change(ExportFacts, outputs=[port.model_copy(update={"shape": shape})])
    stored.change(MeasureFacts, outputs=[output.model_copy(update={"variation_db": variation_db})])
    assert [x.severity for x in stored.verdict().findings if x.check == "quantization-error"] == severities
