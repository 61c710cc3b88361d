"""Checks programs that mix 8 and 16 bits, and the search that gives them to a spec with no scheme."""

import json
import random
from pathlib import Path

import pytest
import torch

import qpipe
from qpipe.report.views import terminal
from tests.support import applied, finding, fired, slow, sqnr_on_new_inputs, zoo

U55, U85 = "ethos-u55-128", "ethos-u85-256"
STANDALONE = {"name": "cortex-m55", "runtime": "standalone"}
UNEVEN = "blocks:uneven_hardswish"
BLOCKS = ("inverted_residual", "convnext_block", "transformer_block")


@pytest.mark.parametrize("seed", [slow(seed) for seed in (0, 1, 3, 5, 7, 8)])
def test_any_calls_may_have_16_bits(build, seed):
    name, target = BLOCKS[seed % 3], (U55, U85, STANDALONE)[seed // 3 % 3]
    graph = torch.export.export(*getattr(zoo("blocks"), name)()).graph
    calls = [node.name for node in graph.nodes if node.op == "call_function" and "getitem" not in node.name]
    rules = [{"call": call, "scheme": "a16w8"} for call in random.Random(seed).sample(calls, len(calls) // 2)]
    report = build(f"blocks:{name}", target, quantizer={"scheme": "a8w8", "overrides": rules})
    assert (report.findings, "fused-conversion" in applied(report)) == ([], True)
    assert sqnr_on_new_inputs(report, f"blocks:{name}") > 24


@pytest.mark.slow
def test_the_fewest_tensors_that_clear_a_finding_get_16_bits(spec, cli):
    narrow = qpipe.build(spec(UNEVEN, U55, quantizer="a8w8"))
    assert (fired(narrow), narrow.precision) == ({"quantization-error"}, None)

    file = spec(UNEVEN, U55)
    report = qpipe.build(file, lock=True)
    assert (report.findings, report.precision.by_need) == ([], True)
    assert [rule.module for rule in report.precision.chosen.overrides] == ["1", "2"]
    assert sqnr_on_new_inputs(report, UNEVEN) > 24
    summary = " ".join(terminal.summary(report).plain.split())
    assert "precision 16 bits for 2 of its tensors, at 1, 2" in summary
    assert f"with 8 bits quantization-error: {finding(narrow, 'quantization-error').message}" in summary
    assert all(stage["cached"] for stage in cli("plan", file, "--json").json["stages"])

    locked = qpipe.build(file, locked=True)
    assert (locked.precision.attempts, locked.pte.sha256) == ([], report.pte.sha256)
    by_hand = qpipe.build(spec(UNEVEN, U55, "by_hand.yaml", quantizer=report.precision.chosen.model_dump()))
    assert by_hand.pte.sha256 == report.pte.sha256
    uniform = qpipe.build(spec(UNEVEN, U55, "uniform.yaml", quantizer="a16w8"))
    assert report.metrics["npu_cycles"] < uniform.metrics["npu_cycles"]


@pytest.mark.parametrize(("name", "target"), [slow("uneven_hardswish", STANDALONE), slow("quiet_tokens", U85)])
def test_what_8_bits_ruin_builds_by_default(build, name, target):
    report = build(f"blocks:{name}", target)
    assert (report.findings, report.precision.best.wide_tensors > 0) == ([], True)
    assert sqnr_on_new_inputs(report, f"blocks:{name}") > 20


@pytest.mark.slow
def test_a_healthy_build_is_not_searched(build):
    report = build("blocks:transformer_block", U85)
    assert (report.findings, report.precision) == ([], None)
    assert {"attention", "split-projection", "folded-gain"} <= applied(report)
    plain = build("blocks:transformer_block", U85, fixes={"disable": ["attention", "split-projection", "folded-gain"]})
    assert report.metrics["npu_cycles"] < plain.metrics["npu_cycles"]


@pytest.mark.slow
def test_a_warning_stays_if_16_bits_do_not_fit_or_were_not_locked(spec):
    checks = {"quantization-error": "warning"}
    narrow = qpipe.build(spec(UNEVEN, U55, quantizer="a8w8", checks=checks), lock=True)
    assert "precision" not in json.loads(Path("model.lock").read_text())
    assert qpipe.build(spec(UNEVEN, U55, checks=checks), locked=True).pte.sha256 == narrow.pte.sha256

    tight = qpipe.build(spec(UNEVEN, U55, checks=checks | {"budget": {"pte": narrow.pte.bytes}}))
    assert (tight.passed, fired(tight), tight.pte.sha256) == (True, {"quantization-error"}, narrow.pte.sha256)
    assert "8 bits, since 16 do not fit" in terminal.summary(tight).plain


@pytest.mark.slow
def test_8_bits_stay_where_the_weights_are_to_blame(build):
    report = build("delicate:uneven_layers", U55, quantizer={"weight_bits": 2, "recover": "off"})
    assert (fired(report), report.precision.chosen.overrides) == ({"quantization-error"}, [])
    assert "8 bits, since 16 did not help" in terminal.summary(report).plain


@pytest.mark.slow
def test_a_16_bit_mean_is_faster_as_convolutions(build):
    model, keys = "blocks:squeezed_picture", {"quantizer": "a16w8"}
    report, plain = (build(model, U55, fixes={"disable": off}, **keys) for off in ([], ["wide-mean"]))
    assert (report.findings, "wide-mean" in applied(report)) == ([], True)
    assert report.metrics["npu_cycles"] < plain.metrics["npu_cycles"]
    assert report.metrics["sqnr_db"] > 35
