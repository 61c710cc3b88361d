"""A failure names the layers behind it, with no further command. These are whole builds."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import qpipe
from qpipe.pipeline import project
from qpipe.pipeline.builder import Build
from qpipe.pipeline.session import Session
from tests.support import ZOO, Steps, finding, run, zoo, zoo_spec

M55, U55 = "cortex-m55", "ethos-u55-128"
AS_IT_IS = {"quantizer": {"scheme": "a8w8"}, "fixes": "none"}
STRICT = {"quantization-error": {"error_db": 20}}
LENIENT = {"quantization-error": "off"}

pytestmark = pytest.mark.slow


def source_line(origin):
    return (ZOO / Path(origin.file).name).read_text().splitlines()[origin.line - 1].strip()


@pytest.mark.parametrize(
    ("model", "module", "line", "cause"),
    [
        ("channels", "culprit.up", "return self.down(self.up(x))", "channels have unlike sizes under one scale"),
        ("outliers", "culprit", "return (x + self.spike)[..., 1:]", "a few outliers set its scale"),
        ("zeros", "culprit", "power", "round to 0, and the model takes the logarithm"),
    ],
)
def test_an_inaccurate_build_names_the_layer_and_the_cause(cli, spec, model, module, line, cause):
    result = cli("build", spec(f"lossy:{model}", U55, checks=STRICT, **AS_IT_IS))
    found = finding(qpipe.api.Report.find(Path("build/model/rejected"))[0], "quantization-error")
    first = found.details[0]
    assert (first.origin.module, found.origin) == (module, first.origin)
    assert line in source_line(first.origin)
    assert cause in first.message
    assert {x.origin.module for x in found.details} == {module}
    assert f"= note: {first}" in result.out


def test_narrow_weights_are_blamed(build):
    quantizer = {"scheme": "a8w8", "overrides": [{"module": "culprit", "weight_bits": 2}]}
    found = finding(build("lossy:plain", U55, fixes="none", quantizer=quantizer, checks=STRICT), "quantization-error")
    assert [(x.origin.module, "the weights of conv2d" in x.message) for x in found.details] == [("culprit", True)]
    assert "comes from the weights" in found.hint


def test_values_that_calibration_did_not_see_are_blamed(build):
    data = zoo_spec("lossy:plain", U55)["data"]
    data["evaluation"]["args"]["gain"] = 12
    found = finding(build("lossy:plain", U55, data=data, checks=STRICT, **AS_IT_IS), "quantization-error")
    assert 'rounding input "x"' in found.details[0].message
    assert "which calibration did not see" in found.details[0].message
    assert found.hint == "add such samples to the calibration data"


def test_only_a_reported_failure_pays_for_its_explanation(spec, own_cache):
    def ran(how, *settings):
        with Session(progress=(progress := Steps())) as session:
            how(Build(project.load(spec("cases:quiet_linear", U55, verify="off", **AS_IT_IS), settings), session))
        return {"diagnose", "scratch"}.intersection(progress.names)

    failing = "checks.quantization-error.warning_db=99", "checks.budget.ram=1"
    assert not ran(Build.run)
    assert not ran(Build.verify, *failing)
    assert ran(Build.run, *failing) == {"diagnose", "scratch"}


@pytest.mark.parametrize(
    ("target", "budget"), [(U55, "ram"), (M55, "total_ram"), ({"name": "cortex-m4", "runtime": "standalone"}, "ram")]
)
def test_too_much_ram_names_the_peak_and_what_is_alive(build, target, budget):
    report = build("lossy:bottleneck", target, verify="off", checks={"budget": {budget: 100}}, quantizer={"io": "int8"})
    peak, *alive = finding(report, "budget").details
    named = {x.origin.module: x.message for x in alive if x.origin and "result" in x.message}
    assert "is fullest at conv2d" in peak.message
    assert peak.origin.module in ("expand", "depthwise")
    assert named["stem"].startswith("1,024 bytes")
    if report.pte:  # generated kernels take turns row by row, and never hold these whole
        assert peak.origin.module == "depthwise"
        assert [named[x][:11] for x in ("expand", "depthwise")] == ["6,144 bytes"] * 2


def test_agreement_is_the_share_of_samples_that_keep_their_class(build, cli):
    model = "lossy:classifier"
    report = build(model, U55, quantizer={"scheme": "a8w8", "weight_bits": 2}, fixes="none", checks=LENIENT)
    samples = np.stack([x for (x,) in zoo("samples").like(model, 12, seed=2)])
    with torch.no_grad():
        expected = zoo("lossy").classifier()[0](torch.from_numpy(samples)).numpy()
    share = (run(report, [samples])[0].argmax(-1) == expected.argmax(-1)).mean()
    assert 0 < report.metrics["agreement"] == share < 1
    assert f"agreement    {share:.4f}" in cli("build", "model.yaml").out
    shutil.copy("build/model/report.json", "coarse.json")
    assert build(model, U55).metrics["agreement"] > share
    assert cli("diff", "build/model", "coarse.json", "--fail-on", "agreement:-0.01").status == 1


def test_only_what_can_be_class_scores_has_an_agreement(build):
    report = build("lossy:zeros", U55, checks=STRICT, **AS_IT_IS)
    assert "quantized_sqnr_db" in report.metrics
    assert not [name for name in report.metrics if "agreement" in name]


@pytest.mark.parametrize(
    ("target", "reasons"),
    [
        (U55, {"prod": "has no such operator", "max_pool2d": "needs stride = 1"}),
        (M55, {"prod": "no integer form of prod", "add": "with alpha=0.5", "to": "real values into int32"}),
        ("xnnpack", {"prod": "has no such operator", "add": "alpha != 1"}),
    ],
)
def test_work_that_is_left_to_the_cpu_says_why(build, target, reasons):
    report = build("lossy:refused", target, verify="off", checks=LENIENT, **AS_IT_IS)
    found = {x.origin.op: x.why for x in report.findings if x.check == "cpu-fallback"}
    assert {op: why for op, why in reasons.items() if why in found[op]} == reasons
    assert not re.search("EdgeOp|TOSA|aten|as it is used here", " ".join(found.values()))
