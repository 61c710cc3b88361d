"""Builds give the checks the facts that they need. What a check makes of them is in test_on_facts.py."""

from pathlib import Path

import numpy as np
import pytest

import qpipe
from qpipe.pipeline.builder import Build
from qpipe.pipeline.session import Session
from tests.checks.stored import FAULTY, HEALTHY, Stored, load_project
from tests.support import finding, fired, status, zoo_spec

M55, U55 = "cortex-m55", "ethos-u55-128"


@pytest.mark.slow
@pytest.mark.parametrize("name", HEALTHY | FAULTY)
def test_a_real_build_is_judged_as_its_stored_facts_are(name):
    def essence(verdict):
        return [(x.name, x.status) for x in verdict.checks], [(x.check, x.severity, x.hint) for x in verdict.findings]

    with Session() as session:
        assert essence(Build(load_project(name), session).verify()) == essence(Stored(name).verdict())


def test_a_finding_names_the_module_and_the_line(digits):
    report = qpipe.build(
        digits, set={"target": M55, "checks.missing-kernels.available": "cortex_m::quantize_per_tensor"}
    )
    found = next(x for x in report.findings if "quantized_linear" in x.message)
    assert (found.origin.file, found.origin.module) == ("model.py", "head")
    assert "self.head(" in (digits.parent / "model.py").read_text().splitlines()[found.origin.line - 1]


SAMPLES = np.random.default_rng(0).normal(size=(16, 3, 8, 8)).astype(np.float32)


@pytest.mark.slow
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


@pytest.mark.slow
def test_an_outlier_is_measured_in_steps(build):
    np.save("held_out.npy", np.where(np.arange(SAMPLES.size).reshape(SAMPLES.shape) == 0, 1e4, SAMPLES))
    data = zoo_spec("cases:plain_cnn", M55)["data"] | {"evaluation": "held_out.npy"}
    assert "wraps" in finding(build(data=data, checks={"quantization-error": "off"}), "isa-contract").why


@pytest.mark.slow
def test_accuracy_and_the_error_that_it_excuses(digits):
    assert "quantization-error" in fired(
        qpipe.build(digits, set={"checks.quantization-error": {"warning_db": 90, "error_db": 90}}), "warning"
    )
    np.save(digits.with_name("faint.npy"), np.load(digits.with_name("calibration.npz"))["image"] / 30)
    miscalibrated = {"data.calibration": digits.with_name("faint.npy")}
    assert "quantization-error" in fired(qpipe.build(digits, set=miscalibrated), "error")
    assert fired(qpipe.build(digits, set=miscalibrated | {"checks.quantization-error": "off"}), "error") == {"accuracy"}


@pytest.mark.slow
def test_a_metric_of_ones_own(digits):
    Path("metric.py").write_text(
        "def margin(logits, labels):\n    return logits.gather(2, labels.view(-1, 1, 1)).mean()\n"
    )
    report = qpipe.build(digits, set={"verify.metric": "metric.py:margin", "checks.accuracy.max_drop": 0.5})
    assert report.metrics["top1"] is None
    assert report.metrics["score"] == pytest.approx(report.metrics["float_score"], abs=0.5)
    assert report.metrics["score"] > 2


@pytest.mark.slow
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


def test_saturation_is_the_share_of_all_samples_values(build):
    usual = np.random.default_rng(0).uniform(-1, 1, (48, 3, 8, 8)).astype(np.float32)
    np.save("calibration.npy", usual)
    np.save("evaluation.npy", np.concatenate([usual[:6], np.full_like(usual[:2], 5)]))
    report = build(data={"calibration": "calibration.npy", "evaluation": "evaluation.npy"})
    assert finding(report, "saturation").message == f'input "{report.inputs[0].name}" clips 25% of its values'
