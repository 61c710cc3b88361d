"""`npu-mismatch` and its repairs, in whole builds and on files."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import qpipe
from tests.npu.support import U55, U85, VELA_FIXES
from tests.support import PTE, applied, finding, fired, run, slow, sqnr_on_new_inputs, status

SKIP = "miscompiled:skip_connection"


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
