"""Whole builds in which only a few samples, far from the start of the file, show what is wrong."""

from pathlib import Path

import numpy as np
import pytest
import yaml

import qpipe
from tests.support import finding, fired, run

RNG = np.random.default_rng(0)
MODEL = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 3)
        self.layer.weight.data, self.layer.bias.data = torch.eye(3), torch.tensor([0, 0, {bias}])

    def forward(self, x):
        y = self.layer(x)
        return {result}
"""


def built(result, calibration, evaluation, bias=0.0, labels=None, **keys):
    Path("model.py").write_text(MODEL.format(result=result, bias=bias))
    np.save("calibration.npy", calibration.astype("f4"))
    np.savez("evaluation.npz", x=evaluation.astype("f4"), **{} if labels is None else {"label": labels})
    data = {"path": "evaluation.npz", "labels": None if labels is None else "label"}
    spec = {"qpipe": 1, "model": {"source": "model.py:Net", "inputs": [{"shape": [1, 3]}]}, "target": "xnnpack"}
    spec["data"] = {"calibration": "calibration.npy", "evaluation": data}
    Path("spec.yaml").write_text(yaml.safe_dump(spec | keys))
    return qpipe.build("spec.yaml")


def usual(count):
    return RNG.uniform(-1, 1, (count, 3))


def with_a_rare_class():
    """Its third feature goes beyond calibration's."""
    return np.r_[usual(1500), [[0.2, 0.1, 2.6]] * 8]


@pytest.mark.parametrize(
    ("labelled", "check", "message"),
    [
        (True, "accuracy", "class 2 is found in 0 of its 8 samples, against 8 in float"),
        pytest.param(False, "quantization-error", "gives class 2 in 0 of the 8", marks=pytest.mark.slow),
    ],
)
def test_a_rare_class_that_is_never_found_is_refused(labelled, check, message):
    samples = with_a_rare_class()
    labels = (samples - [0, 0, 2]).argmax(1) if labelled else None
    report = built("y", usual(100), samples, bias=-2.0, labels=labels)
    assert (report.passed, message in finding(report, check).message) == (False, True)


@pytest.mark.slow
def test_a_rare_alarm_that_never_fires_is_refused():
    report = built("y[:, 2:] > 1.5", usual(100), with_a_rare_class(), checks={"cpu-fallback": "off"})
    assert "gives true in 0 of the 8" in finding(report, "quantization-error").message


@pytest.mark.slow
def test_rare_peaks_that_are_clipped_are_refused():
    report = built("y[:, 2:]", usual(100), np.r_[usual(3000), [[0, 0, 2.6]] * 3])
    assert not report.passed
    assert "lost in 3 of the 3 samples in which it is furthest" in finding(report, "quantization-error").message


@pytest.mark.parametrize(("quiet", "passes"), [(160, False), pytest.param(40, True, marks=pytest.mark.slow)])
def test_quiet_samples_that_give_zero_are_found(quiet, passes):
    samples = np.r_[usual(200 - quiet), usual(quiet) * 0.001]
    report = built("torch.cat([y, y], 1)", samples, samples)
    assert report.passed == passes
    assert f"lost in {quiet} quiet samples of 200" in finding(report, "quantization-error").message


@pytest.mark.slow
def test_clipping_in_the_last_samples_counts():
    assert "saturation" in fired(built("y", usual(200), np.r_[usual(100), usual(100) * 1.3]))


@pytest.mark.slow
def test_a_mask_is_fitted_to_the_last_sample_too():
    samples = np.r_[usual(200), [[0, 0, 20]]]
    masked = "y.masked_fill(torch.tensor([False, False, True]), 0).add(torch.tensor([0, 0, -1e4])).add(x).softmax(1)"
    report = built(masked, samples, samples, target="cortex-m4", quantizer={"observer": "minmax"})
    assert run(report, [samples[-1:].astype("f4")])[0].ravel()[2] < 0.01


FAULT = """
from qpipe.fixes import Fix

class Fault(Fix):
    name, point, float_builds = "fault", "{point}", True

    def apply(self, module, context):
        for node in module.graph.nodes:
            if "clamp" in str(node.target):
                node.update_arg(2, 4.0)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("point", "role", "check"),
    [("edge", 1, "lowering-mismatch"), ("float", 0, "export-mismatch"), ("float", 1, "export-mismatch")],
)
def test_a_fault_that_only_the_last_sample_shows_is_found(point, role, check):
    Path("fault.py").write_text(FAULT.format(point=point))
    samples = [usual(100), usual(100)]
    samples[role][-1, 1] = 4.2
    report = built("y.clamp(-9.0, 9.0)", *samples, target="portable", fixes={"enable": ["fault.py:Fault"]})
    assert fired(report, "error") == {check}
