"""A goal finds a better program, the same one every time, within the budget. An overlay saves RAM safely."""

import json
from pathlib import Path

import numpy as np
import pytest

import qpipe
from qpipe import UsageError
from qpipe.report.views import terminal
from tests.support import applied, finding, rerun, run, zoo

M55, U55 = "cortex-m55", "ethos-u55-128"
MODEL = "optimizable:narrow_picture"
INT8 = {"quantizer": {"io": "int8"}}


def outputs(report, model):
    return run(report, [np.stack([x for (x,) in zoo("samples").like(model, 4, seed=3)])])[0]


def test_a_goal_gives_the_same_outputs_for_less(build):
    default = build(MODEL, U55, **INT8)
    expected, best = outputs(default, MODEL), build(MODEL, U55, goal="cycles", **INT8)
    assert best.passed
    assert np.array_equal(outputs(best, MODEL), expected)
    assert best.metrics["npu_cycles"] == min(x.figures.cycles for x in best.search.trials if not x.problem)
    assert best.search.gain == 1 - best.metrics["npu_cycles"] / default.metrics["npu_cycles"] > 0.05
    assert applied(best) >= set(best.search.chosen.fixes) != set()
    assert "quantize" not in rerun(best)


@pytest.mark.slow
def test_the_choice_is_the_same_on_one_core_is_pinned_and_can_be_written_out(spec, cli):
    file = spec(MODEL, U55, goal="cycles", outputs=["html"], **INT8)
    first = qpipe.build(file, lock=True)
    assert json.loads(Path("model.lock").read_text())["search"] == first.search.chosen.model_dump(mode="json")
    assert 'id="search"' in Path("build/model/report.html").read_text()
    assert all(stage["cached"] for stage in cli("plan", file, "--json").json["stages"])
    again = cli("build", file, "--jobs", 1, "--json")
    assert again.json["search"] == first.search.model_dump(mode="json")
    assert f"search {len(first.search.trials)}: " in again.err
    locked = qpipe.build(file, locked=True)
    assert (locked.search.trials, locked.pte.sha256) == ([], first.pte.sha256)
    chosen = first.search.chosen
    target = {"name": U55, "optimise": chosen.optimise, "vela_flags": list(chosen.vela_flags)}
    assert qpipe.build(spec(MODEL, target, fixes={"enable": list(chosen.fixes)}, **INT8)).pte.sha256 == first.pte.sha256


@pytest.mark.slow
def test_it_keeps_within_the_budget_and_a_failed_budget_suggests_it(build):
    fastest, smallest = (build(MODEL, U55, goal=goal, **INT8) for goal in ("cycles", "ram"))
    limit = smallest.metrics["ram_bytes"]
    assert limit < fastest.metrics["ram_bytes"]
    assert "goal: ram" in finding(build(MODEL, U55, checks={"budget": {"ram": limit}}, **INT8), "budget").hint
    within = build(MODEL, U55, goal="cycles", checks={"budget": {"ram": limit}}, **INT8)
    assert within.passed
    assert fastest.metrics["npu_cycles"] <= within.metrics["npu_cycles"] <= smallest.metrics["npu_cycles"]
    nearest = build(MODEL, U55, goal="cycles", checks={"budget": {"ram": 100}}, **INT8)
    assert (nearest.passed, nearest.metrics["ram_bytes"]) == (False, limit)


@pytest.mark.slow
def test_it_leaves_alone_what_the_spec_decides(build):
    report = build(
        MODEL, {"name": U55, "optimise": "size"}, goal="cycles", fixes={"disable": ["exchanged-axes"]}, **INT8
    )
    assert {part for trial in report.search.trials for part in trial.choice.parts}.isdisjoint({"exchanged-axes"})
    assert not any(trial.choice.vela_flags or trial.choice.optimise for trial in report.search.trials)


@pytest.mark.slow
def test_on_cortex_m_ram_is_bought_with_work_and_cycles_are_not(build):
    model = "optimizable:wide_middle"
    default = build(model, M55)
    expected, small = outputs(default, model), build(model, M55, goal="ram")
    assert np.array_equal(outputs(small, model), expected)
    assert small.metrics["total_ram_bytes"] < 0.8 * default.metrics["total_ram_bytes"]
    assert default.metrics["macs"] == 32 * 32 * 24 * (2 * 9 + 9) + 16 * 16 * 4 * 24 * 9 < small.metrics["macs"]
    assert default.metrics["copied_bytes"] == 2 * 32 * 32 + 4 * 16 * 16 < small.metrics["copied_bytes"]
    assert set(small.search.added_kernels) == set(small.operators) - set(default.operators) != set()
    assert "it adds the kernels aten::" in terminal.search_outcome(small.search)
    assert build(model, M55, goal="cycles").pte.sha256 == default.pte.sha256


@pytest.mark.slow
def test_the_least_ram_does_without_scratch_that_only_saves_instructions(build):
    default, small = (build("kernel_limits:single_pixel", "cortex-m4", goal=goal) for goal in ("cycles", "ram"))
    assert (default.search.chosen.parts, small.search.chosen.parts) == ([], ["no few-pixels"])
    assert small.metrics["ram_bytes"] < default.metrics["ram_bytes"]
    assert small.metrics["sqnr_db"] == default.metrics["sqnr_db"]


def test_a_goal_needs_a_figure(build):
    with pytest.raises(UsageError, match="nothing estimates the cycles of a program for xnnpack"):
        build(target="xnnpack", goal="cycles")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "keys"),
    [
        (MODEL, INT8),
        ("cases:running_state", {}),
        ("optimizable:around_the_cpu", {"partitioner": {"keep_on_cpu": [{"op": "sigmoid"}]}}),
    ],
)
def test_an_overlay_holds_inputs_and_outputs_once(build, model, keys):
    apart = build(model, U55, **keys)
    overlaid = build(model, U55, firmware={"overlay": True, "constant_methods": False}, **keys)
    assert overlaid.passed
    assert "the overlay" in overlaid.provenance["sqnr_db"]
    assert overlaid.metrics["sqnr_db"] == apart.metrics["sqnr_db"]
    assert overlaid.metrics["npu_scratch_bytes"] <= overlaid.metrics["ram_bytes"]
    if "state" not in model:  # a few bytes of state gain nothing, since they have to lie clear of loading's own memory
        assert overlaid.metrics["total_ram_bytes"] < apart.metrics["total_ram_bytes"]
    assert qpipe.check(overlaid.pte.path, U55).passed
    if keys is INT8:
        assert overlaid.metrics["ram_bytes"] == overlaid.metrics["npu_scratch_bytes"]
        assert overlaid.pte.bytes < apart.pte.bytes - 2000
        assert overlaid.inputs == apart.inputs
