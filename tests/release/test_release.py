"""What was written by a release, or against one, keeps working. The folders beside this file never change."""

import importlib
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import qpipe
from qpipe.report.views import terminal
from tests.support import IMPROVEMENTS, QPIPE, applied, install

RELEASE = Path(__file__).parent / "0.1.0"
AS_RELEASED = [f"fixes.disable=[{', '.join(sorted(IMPROVEMENTS))}]", "quantizer.recover=off"]
"""These settings leave out what has been added to make programs better."""
PUBLIC = {
    "qpipe": "Audit QpipeError Report StageError SweepResult ToolError UsageError build check sweep",
    "qpipe.checks": "Check Finding Skip",
    "qpipe.facts.model": "CalibrationFacts EvaluationFacts ExportFacts LowerFacts QuantizeFacts",
    "qpipe.facts.numerics": "BaselineFacts ConfirmFacts ExpectationFacts MeasureFacts RunFacts RunnerFacts",
    "qpipe.facts.program": "Delegate Estimate Instruction Method ProgramFacts Tensor",
    "qpipe.fixes": "Declined Fix Repaired",
    "qpipe.spec.targets": "Target",
    "qpipe.targets": "Capabilities DelegateKind Target",
    "qpipe.worker.backends.base": "Backend Choice Compiled DelegateSupport Hooks Plan Signature",
    # A plugin's target may name these, or subclass them.
    "qpipe.worker.backends.cortex_m": "CortexM",
    "qpipe.worker.backends.ethos_u": "EthosU",
    "qpipe.worker.backends.tosa": "Tosa",
    "qpipe.worker.backends.vgf": "Vgf",
    "qpipe.worker.backends.xnnpack": "Xnnpack",
}


@pytest.fixture
def old():
    return shutil.copytree(RELEASE / "project", Path("project").absolute())


def keys(document, path=""):
    """Every key of a JSON document, with the ones around it."""
    if isinstance(document, list):
        return {key for item in document for key in keys(item, path)}
    if isinstance(document, dict):
        return {key for name, value in document.items() for key in {f"{path}/{name}", *keys(value, f"{path}/{name}")}}
    return set()


@pytest.mark.parametrize("module", PUBLIC)
def test_the_public_names_are_importable(module):
    assert [name for name in PUBLIC[module].split() if not hasattr(importlib.import_module(module), name)] == []


def test_a_spec_with_a_users_fixes_can_still_give_its_bytes(old):
    report = qpipe.build(old / "spec.yaml", set=AS_RELEASED)
    assert Path(report.pte.path).read_bytes() == (old / "built/net.pte").read_bytes()
    assert applied(report) >= {"halve_by_multiplying", "census"}


def test_a_better_program_keeps_the_inputs_and_outputs(old):
    before, after = qpipe.Report.find(old / "built")[0], qpipe.build(old / "spec.yaml")
    assert (after.inputs, after.outputs) == (before.inputs, before.outputs)
    assert after.metrics["sqnr_db"] >= before.metrics["sqnr_db"] - 0.5


def test_a_lock_opens_and_refuses_other_bytes_alone(old, cli):
    result = cli("build", old / "spec.yaml", "--locked")
    assert (result.status, "the .pte's sha256" in result.err) == (3, True)
    lock = json.loads((old / "spec.lock").read_text())
    (old / "spec.lock").write_text(json.dumps(lock | {"pte": qpipe.build(old / "spec.yaml").pte.sha256}))
    assert cli("build", old / "spec.yaml", "--locked").status == 0


def test_a_report_opens_whole(old):
    report, _ = qpipe.Report.find(old / "built")
    assert report.model_dump(mode="json", exclude_unset=True) == json.loads((old / "built/report.json").read_text())
    assert "for tensors" in terminal.summary(report).plain


def test_a_build_folder_runs_is_audited_and_is_compared(old, cli):
    np.savez("inputs.npz", np.load(old / "expected.npz")["input_0"])
    assert cli("run", old / "built", "inputs.npz", "--out", "outputs.npz").status == 0
    assert np.array_equal(np.load("outputs.npz")["output"], np.load(old / "expected.npz")["expected_0"])
    assert qpipe.check(old / "built/net.pte", "ethos-u55-128", data=old / "expected.npz").passed
    qpipe.build(old / "spec.yaml", set=AS_RELEASED)
    assert cli("diff", old / "built", "build/net", "--json").json["same_program"]


def test_a_build_replaces_the_folder_and_keeps_its_keys_and_its_c(old):
    before = {file.name: file.read_bytes() for file in (old / "built").glob("*.*")}
    assert qpipe.build(old / "spec.yaml", out=old / "built", set=AS_RELEASED).passed
    after = {file.name: file.read_bytes() for file in (old / "built").glob("*.*")}
    assert keys(json.loads(before["report.json"])) <= keys(json.loads(after["report.json"]))
    assert set(before["net.h"].splitlines()) <= set(after["net.h"].splitlines())
    commands = {line for line in before["net.cmake"].splitlines() if not line.startswith(b"#")}
    assert commands <= set(after["net.cmake"].splitlines())


@pytest.mark.slow
def test_shards_merge_with_each_other_and_with_new_ones(old, cli):
    assert cli("merge", old / "shard1", old / "shard2", "--out", "merged").status == 0
    qpipe.sweep(old / "sweep.yaml", shard="2/2", out="new")
    assert cli("merge", old / "shard1", "new", "--out", "mixed").status == 0
    merged, mixed = (qpipe.SweepResult.read(Path(name)).trials for name in ("merged", "mixed"))
    assert [(x.status, x.pareto) for x in merged] == [("passed", False), ("passed", True)]
    assert [x.status for x in mixed] == ["passed", "passed"]
    assert Path(merged[0].pte.path).read_bytes() == Path(mixed[0].pte.path).read_bytes()


@pytest.mark.slow
def test_a_plugin_adds_a_check_a_fix_and_targets(spec):
    environment = install(shutil.copytree(RELEASE / "plugin", Path("plugin").absolute()), "site")
    plain = spec(target="plain-board", file="plain.yaml", name="plain", checks={"small": {"most": 1}})
    big = spec(target="big-board", file="big.yaml", name="big")
    result = subprocess.run([*QPIPE, "build", plain, big, "--json"], env=environment, capture_output=True)
    plain, big = json.loads(result.stdout)["builds"]
    assert ([x["check"] for x in plain["findings"]], plain["fixes"][0]["name"]) == (["small"], "look")
    assert (big["status"], big["metrics"]["sqnr_db"] > 24) == ("passed", True)
    assert "the plugin has finished the graph" in Path("build/big/build.log").read_text()
