"""Builds from ONNX and TFLite files."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import qpipe
from qpipe.checks.export_mismatch import ExportMismatch
from tests.standalone.support import M4, standalone
from tests.support import decibels, finding, fired, run, slow
from tests.worker.importing import load, on_the_runtime, onnx_classifier, onnx_file, tflite_classifier


def built(model, target="portable", **keys):
    np.save("samples.npy", np.random.default_rng(0).random((32, 8, 8, 3), np.float32))
    data = {} if target == "portable" else {"calibration": "samples.npy"}
    Path("spec.yaml").write_text(
        json.dumps({"qpipe": 1, "model": model, "data": data, "target": target, **keys}, default=str)
    )
    return qpipe.build("spec.yaml")


@pytest.mark.parametrize("write", [onnx_classifier, tflite_classifier])
@pytest.mark.parametrize(
    ("target", "least_db"), [("portable", 100), slow("ethos-u55-128", 25), slow(standalone(M4), 25)], ids=str
)
def test_a_program_gives_what_the_runtime_of_its_file_does(write, target, least_db):
    report, x = built(file := write(), target), np.random.default_rng(1).random((8, 1, 8, 8, 3), np.float32)
    expected = on_the_runtime(load(file), *([row] for row in x))
    assert report.passed and not fired(report)
    assert decibels(np.stack([y for (y,) in expected]), run(report, [x])[0]) > least_db


def test_a_graph_that_differs_from_the_runtime_fails():
    report = built(onnx_classifier(), checks={ExportMismatch.name: {"min_runtime_db": 190}})
    assert not report.passed and "dB from onnxruntime" in finding(report, ExportMismatch.name).message


def test_the_check_says_if_the_runtime_refuses_the_file():
    report = built(onnx_file("(float[4] x) => (int8[4] y) {y = Relu(x)}"))
    assert report.passed and "it refuses the file" in finding(report, ExportMismatch.name).why


@pytest.mark.slow
def test_only_an_onnx_file_needs_the_extra(spec):
    Path("absent").mkdir()
    Path("absent/onnx.py").write_text("raise ModuleNotFoundError('onnx', name='onnx')")

    def build(file):
        environment = os.environ | {"PYTHONPATH": str(Path("absent").absolute())}
        return subprocess.run([sys.executable, "-m", "qpipe", "build", file], env=environment, capture_output=True)

    assert build(spec()).returncode == 0
    Path("onnx.yaml").write_text(json.dumps({"qpipe": 1, "model": str(onnx_classifier()), "target": "portable"}))
    assert b"with its `onnx` extra" in build("onnx.yaml").stderr


def test_init_writes_a_spec_that_builds(cli):
    assert cli("init", tflite_classifier().name, "--target", "portable").status == 0
    assert qpipe.build("qpipe.yaml").passed


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("net.keras", "is a model of Keras"),
        ("net.pt", "a checkpoint or TorchScript"),
        ({"source": "model.onnx", "weights": "model.onnx"}, "holds the whole model"),
        ({"source": "torch.nn:ReLU", "inputs": [{"value": 1}]}, "can have a value"),
    ],
)
def test_a_source_that_cannot_work_is_told_why(model, words):
    onnx_classifier()
    with pytest.raises(qpipe.UsageError, match=words):
        built(model)
