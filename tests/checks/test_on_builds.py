"""Each check that needs the model fires on a real fault, and is quiet on a healthy build."""

from pathlib import Path

import numpy as np
import pytest

import qpipe
from qpipe import checks
from tests.support import finding, fired, status, zoo_spec

M55, U55 = "cortex-m55", "ethos-u55-128"


def test_every_check_passes_on_some_healthy_build(build, digits):
    reports = [
        qpipe.build(digits, set={"checks.budget": {"pte": "64k", "ram": "64k", "npu_cycles": 100_000}}),
        build("cases:running_state", M55),
    ]
    assert not any(report.findings for report in reports)
    passed = {check.name for report in reports for check in report.checks if check.status == "passed"}
    assert passed == set(checks.registry()) - {"output-mismatch"}
    assert all(check.reason for report in reports for check in report.checks if check.status == "skipped")


@pytest.mark.parametrize(
    ("check", "model", "target", "text"),
    [
        ("export-mismatch", "faults:python_state", M55, "does not compute"),
        ("float-island", "cases:narrow_input", U55, "narrow only moves data"),
        ("cpu-fallback", "cases:functional_relu6", U55, "splitting the delegated work"),
        ("cpu-fallback", "cases:same_padding", U55, "nothing is delegated"),
        ("unfused-activation", "cases:conv_relu_cat", U55, "relu is folded into conv2d"),
        ("lowering-mismatch", "cases:conv_relu_cat", U55, "of axis 1"),
        ("lowering-mismatch", "cases:relu_after_view", M55, "wrong"),
        ("lowering-mismatch", "spellings:slightly_negative", U55, "wrong"),
        ("lowering-mismatch", "cases:running_state", "xnnpack", "in sample 0"),
        ("lowering-mismatch", "cases:linear_relu_cat", M55, "does not run"),
        ("delegate-boundary", "cases:roll_output", "tosa-1.0+int+fp", "declared float32, and the blob has int8"),
        ("kernel-dtype", "cases:conv_relu_cat", M55, "aten::convolution.out"),
        ("isa-contract", "cases:strided_row_conv", M55, "single row"),
        ("state", "cases:running_state", M55, "froze the buffer state"),
        ("state", "cases:running_state", "xnnpack", "no initial value"),
        ("quantization-error", "cases:boxes_and_scores", U55, "output[:, 4:8]"),
        ("saturation", "cases:softmax_cat", M55, "clips"),
        ("missing-kernels", "faults:no_kernel", M55, "aten::lgamma"),
    ],
)
def test_fires(build, check, model, target, text):
    report = build(model, target, fixes="none")
    assert text in finding(report, check).message
    assert status(report, check) == "failed"


def test_a_finding_names_the_module_and_the_line(digits):
    report = qpipe.build(
        digits, set={"target": M55, "checks.missing-kernels.available": "cortex_m::quantize_per_tensor"}
    )
    found = next(x for x in report.findings if "quantized_linear" in x.message)
    assert (found.origin.file, found.origin.module) == ("model.py", "head")
    assert "self.head(" in (digits.parent / "model.py").read_text().splitlines()[found.origin.line - 1]


def test_the_partitioner_says_why_and_the_hint_is_valid_yaml(build):
    keys = {"fixes": "none", "quantizer": {"overrides": [{"op": "linear", "per_channel": False}]}}
    found = finding(build("cases:narrow_input", U55, **keys), "cpu-fallback")
    assert "not marked as quantized" in found.why
    assert found.hint.endswith("checks: {cpu-fallback: {allow: [narrow]}}")
    assert "cpu-fallback" not in fired(
        build("cases:narrow_input", U55, checks={"cpu-fallback": {"allow": ["narrow"]}}, **keys)
    )


def test_severity_and_strict(spec):
    path = spec("cases:narrow_input", U55, fixes="none")
    assert qpipe.build(path).passed
    assert not qpipe.build(path, strict=True).passed
    assert fired(qpipe.build(path, set={"checks.cpu-fallback": "error"}), "error") == {"cpu-fallback"}
    assert status(qpipe.build(path, set={"checks.float-island": "off"}), "float-island") == "skipped"


SAMPLES = np.random.default_rng(0).normal(size=(16, 3, 8, 8)).astype(np.float32)


@pytest.mark.parametrize(
    ("calibration", "text"),
    [
        (np.zeros_like(SAMPLES), "is 0 throughout"),
        (SAMPLES[[0, 0, 0]], "the same in all 3"),
        (SAMPLES / 100, "in the evaluation data"),
        (np.abs(SAMPLES * 80).clip(0, 255).astype(np.uint8), "0-255"),
    ],
)
def test_unfit_calibration_data(build, calibration, text):
    np.save("samples.npy", calibration)
    found = finding(
        build(data=zoo_spec("cases:plain_cnn", M55)["data"] | {"calibration": "samples.npy"}), "calibration-data"
    )
    assert text in found.message + found.hint
    assert found.severity == "warning"


def test_a_doomed_build_stops_before_quantizing(build):
    np.save("samples.npy", np.where(np.arange(16)[:, None, None, None] == 5, np.nan, SAMPLES))
    report = build(data={"calibration": "samples.npy"})
    assert "sample 5 has NaN" in finding(report, "calibration-data").message
    assert [stage.name for stage in report.stages] == ["export"]
    assert status(report, "lowering-mismatch") == "skipped"


def test_random_calibration_warns(build):
    assert "accuracy means nothing" in finding(build(data={"calibration": "random"}), "calibration-data").message


def test_mve_quantize_wraps_on_an_outlier(build):
    np.save("held_out.npy", np.where(np.arange(SAMPLES.size).reshape(SAMPLES.shape) == 0, 1e4, SAMPLES))
    keys = {
        "data": zoo_spec("cases:plain_cnn", M55)["data"] | {"evaluation": "held_out.npy"},
        "checks": {"quantization-error": "off"},
    }
    assert "wraps" in finding(build(target=M55, **keys), "isa-contract").why
    assert "isa-contract" not in fired(build(target="cortex-m4", **keys))


def test_accuracy_and_the_error_that_it_excuses(digits):
    assert "quantization-error" in fired(
        qpipe.build(digits, set={"checks.quantization-error": {"warning_db": 90, "error_db": 90}}), "warning"
    )
    np.save(digits.with_name("faint.npy"), np.load(digits.with_name("calibration.npz"))["image"] / 30)
    miscalibrated = {"data.calibration": digits.with_name("faint.npy")}
    assert "quantization-error" in fired(qpipe.build(digits, set=miscalibrated), "error")
    assert fired(qpipe.build(digits, set=miscalibrated | {"checks.quantization-error": "off"}), "error") == {"accuracy"}


def test_a_metric_of_ones_own(digits):
    Path("metric.py").write_text(
        "def margin(logits, labels):\n    return logits.gather(2, labels.view(-1, 1, 1)).mean()\n"
    )
    report = qpipe.build(digits, set={"verify.metric": "metric.py:margin", "checks.accuracy.max_drop": 0.5})
    assert report.metrics["top1"] is None
    assert report.metrics["score"] == pytest.approx(report.metrics["float_score"], abs=0.5)
    assert report.metrics["score"] > 2


@pytest.mark.parametrize(("key", "metric"), [("pte", "pte_bytes"), ("ram", "ram_bytes"), ("npu_cycles", "npu_cycles")])
def test_budget_holds_to_the_byte(digits, key, metric):
    used = qpipe.build(digits).metrics[metric]
    assert qpipe.build(digits, set={f"checks.budget.{key}": used}).passed
    assert fired(qpipe.build(digits, set={f"checks.budget.{key}": used - 1})) == {"budget"}


def test_io_contract(build):
    Path("passes.py").write_text(
        "from qpipe.fixes import Fix\nimport torch\n"
        "class FloatTail(Fix):\n"
        "    point = 'converted'\n"
        "    def apply(self, module, context):\n"
        "        output = module.graph.output_node()\n"
        "        with module.graph.inserting_before(output):\n"
        "            output.args = (module.graph.call_function(torch.ops.aten.clone.default, output.args),)\n"
    )
    report = build(quantizer={"io": "int8"}, fixes={"enable": ["passes.py:FloatTail"]})
    assert finding(report, "io-contract").message == 'output "output" is float32, not int8'
