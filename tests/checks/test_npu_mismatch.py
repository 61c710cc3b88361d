"""`npu-mismatch` and its repairs, in whole builds and on files."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import qpipe
from qpipe.worker.backends.ethos_u.probing import representatives
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.pte.file import Pte
from tests.npu.support import U55, U85, VELA_FIXES, compiled, graph_of
from tests.support import PTE, applied, finding, fired, run, slow, sqnr_on_new_inputs, status

SKIP, GATED = "miscompiled:skip_connection", "miscompiled:gated_linear"


@pytest.mark.parametrize(
    ("model", "target", "fix"),
    [
        ("skip_connection", U55, "rescale-offset"),
        slow("minimum_between_others", "ethos-u65-256", "rescale-offset"),
        slow("causal_gate", U55, "activation-offset"),
        slow("channel_extremes", U55, "reduction-offset"),
        slow("channel_extremes", U85, "reduction-offset"),
        slow("few_channels_joined", U85, "transposed-weights"),
        slow("distance_features", U85, "chain-offset"),
        slow("folded_rows", U55, "block-dependency"),
    ],
)
def test_a_miscompiled_model_is_repaired_or_refused(build, model, target, fix):
    report = build(model := f"miscompiled:{model}", target)
    assert not report.findings
    assert fix in applied(report)
    assert sqnr_on_new_inputs(report, model) >= 24
    unrepaired = build(model, target, fixes={"disable": VELA_FIXES})
    assert (unrepaired.passed, status(unrepaired, "npu-mismatch")) == (False, "failed")


@pytest.mark.slow
def test_the_summary_says_what_ran_what_was_done_and_its_cost(cli, spec):
    result = cli("build", spec(SKIP, U55, fixes={"disable": ["rescale-offset"]}))
    assert result.status == 0
    text = " ".join(result.out.split())
    assert "equivalent-form at" in text
    assert "before CONCAT, for" in text
    assert "more cycles" in text
    assert "qpipe's interpreter for the Ethos-U command streams" in text


@pytest.fixture
def wrong(spec):
    return qpipe.build(spec(SKIP, U55, fixes="none"), out="wrong")


def test_a_finding_names_the_operation_and_the_layer(wrong):
    found = finding(wrong, "npu-mismatch")
    assert re.search("NPU_OP_CONV at offset 0x.*, which reads bytes that nothing wrote", found.why)
    assert found.origin.op == "cat"
    assert "fixes" in found.hint


def test_accuracy_comes_from_the_stream(wrong, build):
    assert wrong.metrics["sqnr_db"] < 10 < build(SKIP, U55).metrics["sqnr_db"]


@pytest.mark.slow
def test_the_streams_are_checked_without_verification_too(build):
    assert "npu-mismatch" in fired(build(SKIP, U55, fixes="none", verify="off"), "error")


def test_check_compares_a_file_with_the_graphs_beside_it(wrong, build):
    assert "NPU_OP_CONV" in finding(qpipe.check(wrong.pte.path, U55), "npu-mismatch").why
    assert status(qpipe.check(build(SKIP, U55).pte.path, U55), "npu-mismatch") == "passed"


@pytest.mark.slow
def test_a_file_alone_runs_and_is_checked_against_data(wrong, build, cli):
    good, inputs = build(SKIP, U55), np.random.default_rng(0).normal(size=(4, 1, 2, 6, 10)).astype(np.float32)
    np.savez("data.npz", input_0=inputs, expected_0=(expected := run(good, [inputs])[0]))
    shutil.copy(good.pte.path, "good.pte")
    shutil.copy(wrong.pte.path, "wrong.pte")

    assert cli("run", "good.pte", "inputs.npz", "--out", "outputs.npz").status == 0
    assert np.array_equal(*np.load("outputs.npz").values(), expected)
    result = qpipe.check("good.pte", U55, data="data.npz")
    assert (status(result, "output-mismatch"), status(result, "npu-mismatch")) == ("passed", "skipped")
    assert fired(qpipe.check("wrong.pte", U55, data="data.npz")) >= {"output-mismatch"}


@pytest.mark.slow
def test_a_graph_that_is_not_behind_the_blob_proves_nothing(wrong, build):
    good = Path(build(SKIP, U55).pte.path)
    shutil.copy(Path(wrong.pte.path).with_name("delegates") / "0.tosa", good.with_name("delegates"))
    assert status(qpipe.check(good, U55), "npu-mismatch") == "skipped"


def test_an_operation_that_would_start_too_early_is_held_back(spec):
    report = qpipe.build(spec(GATED, U55))
    (fix,) = (x for x in report.fixes if x.name == "block-dependency")
    assert (report.findings, [x.op for x in fix.origins]) == ([], ["mul"])
    assert re.fullmatch(r"BLOCKDEP \d in place of \d", fix.notes[0])
    assert sqnr_on_new_inputs(report, GATED) >= 24
    assert status(qpipe.check(report.pte.path, U55), "npu-mismatch") == "passed"
    assert not qpipe.check(shutil.copy(report.pte.path, "alone.pte"), U55).findings


@pytest.mark.parametrize("keys", [{}, slow({"verify": "off"}), slow({"goal": "cycles"})], ids=str)
def test_without_that_repair_the_build_fails_and_so_does_the_file_alone(build, keys):
    report = build(GATED, U55, fixes={"disable": ["block-dependency", "operand-order"]}, **keys)
    found = finding(report, "npu-mismatch")
    assert re.search("MUL at offset 0x.* may read its IFM before NPU_OP_CONV .* BLOCKDEP", found.message)
    assert (report.passed, found.origin.op, found.why) == (False, "mul", None)
    assert "fixes" in found.hint
    for file in (report.pte.path, shutil.copy(report.pte.path, "alone.pte")):
        assert finding(qpipe.check(file, U55), "npu-mismatch").message == found.message


@pytest.mark.slow
def test_a_lock_from_before_the_repair_names_it_and_does_not_hold_it_back(spec, cli):
    wrong = qpipe.build(spec(GATED, U55, fixes={"disable": ["block-dependency"]}))
    qpipe.build(file := spec(GATED, U55), lock=True)
    lock = json.loads(file.with_suffix(".lock").read_text())
    lock["tools"]["qpipe"] = "0.1.9"
    lock["fixes"].remove("block-dependency")
    file.with_suffix(".lock").write_text(json.dumps(lock | {"pte": wrong.pte.sha256}))
    result = cli("build", file, "--locked")
    assert result.status == 3
    assert "the fix block-dependency now applies" in " ".join(result.err.split())


@pytest.mark.slow
def test_an_optimization_that_brings_the_fault_about_is_repaired_too(build):
    model = "miscompiled:gated_linear_in_order"
    assert "block-dependency" not in applied(build(model, U55))
    report = build(model, U55, fixes={"enable": ["operand-order"]})
    assert not report.findings
    assert {"operand-order", "block-dependency"} <= set(applied(report))


@pytest.mark.parametrize(
    "flags", [["--cop-format=COP2"], ["--cop=COP2"], ["--cop-f", "COP2"], ["--separate-io-regions"], ["--sep"]], ids=str
)
def test_a_flag_whose_stream_the_runtime_cannot_load_is_refused(spec, cli, flags):
    result = cli("validate", spec(target={"name": U85, "vela_flags": flags}))
    assert result.status == 2
    assert f"{flags[0]} gives a program that cannot run" in result.err


def test_the_format_that_the_runtime_loads_may_be_named(spec, cli):
    assert cli("validate", spec(target={"name": U85, "vela_flags": ["--cop-format=COP1"]})).status == 0


def test_a_file_in_the_other_format_is_an_error():
    graph = graph_of(lambda f: f.conv(f.input(1, 4, 4, 8), 8))
    stream, _ = compiled(graph, U55, None, "--cop-format=COP2", "--separate-io-regions")
    pte = Pte((PTE / "iocluster_cat_1.3.1_ok.pte").read_bytes())
    Path("other.pte").write_bytes(pte.with_payloads([stream.blob] * len(pte.delegates), {}))
    result = qpipe.check("other.pte", U55)
    assert "the runtime loads only COP1" in finding(result, "npu-mismatch").message
    assert any("--separate-io-regions" in x.hint for x in result.findings if x.check == "delegate-boundary")


def test_the_samples_that_streams_are_probed_on_do_not_depend_on_their_order():
    values = torch.randn(200, 2, 8, generator=torch.Generator().manual_seed(0))
    values[150, 0, 3], values[199, 1, 5], values[77, 1] = 40, -40, 0
    chosen = [
        torch.stack([torch.stack(list(x)) for x in representatives(Series.write(Path(name), rows), 16)])
        for name, rows in (("as-given", values), ("reversed", values.flip(0)))
    ]
    assert torch.equal(*chosen)
    assert len(chosen[0].unique(dim=0)) == 16
    assert all((chosen[0] == values[row]).flatten(1).all(1).any() for row in (150, 199, 77))


def test_a_file_of_an_older_release_runs(cli):
    random = np.random.default_rng(0)
    np.savez("inputs.npz", *(random.uniform(-1, 1, (1, 2, *shape)).astype(np.float32) for shape in ((4, 8), (8, 4))))
    assert cli("run", PTE / "boundary_matmul_1.1.0_ok.pte", "inputs.npz", "--out", "outputs.npz").status == 0
    ((actual,), (x, y)) = np.load("outputs.npz").values(), np.load("inputs.npz").values()
    assert np.allclose(actual, 1 / (1 + np.exp(-x)) @ y, atol=0.05)


def test_an_unknown_command_in_a_file_is_an_error(cli):
    data = (PTE / "iocluster_cat_1.3.1_ok.pte").read_bytes()
    stop = data.index(b"\0\0\xff\xff", data.index(b"COP1"))
    Path("broken.pte").write_bytes(data[:stop] + b"\xfe" + data[stop + 1 :])
    assert "the command 0x00fe at offset" in finding(qpipe.check("broken.pte", U55), "npu-mismatch").message


@pytest.mark.slow
def test_both_branches_of_a_condition_run(build):
    report = build("miscompiled:branches", U85)
    assert status(report, "npu-mismatch") == "passed"
    assert sqnr_on_new_inputs(report, "miscompiled:branches") >= 24
