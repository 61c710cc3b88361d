"""The passes for what only a model that came quantized has."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from qpipe.fixes.catalog import catalog
from qpipe.jobs import Selection
from qpipe.worker.ir import eager, graphs
from qpipe.worker.passes import loading
from qpipe.worker.passes.manager import PassManager
from tests.passes.listing import listing
from tests.passes.support import M55, U55
from tests.worker.importing import Tflite, load
from tests.worker.test_already_quantized import lowered


def softmax(t, classes=3):
    x = t.input(1, classes, **t.coded(0.125, 3))
    return t("SOFTMAX", x, results=[t.coded(1 / 256, -128)], options="Softmax", beta=1)


def linear(t, scales, zero_point, dtype):
    weight = t.tensor((2, 3), data=np.array([[0, 5, 127], [1, 100, 9]], dtype), **t.coded(scales, zero_point, dtype))
    x = t.input(1, 3, **t.coded(0.125, 3, dtype))
    return t("FULLY_CONNECTED", x, weight, -1, results=[t.coded(0.5, 100, dtype)], options="FullyConnected")


def leaky_relu(t):
    x = t.input(1, 3, **t.coded(0.0473, 7))
    return t("LEAKY_RELU", x, results=[t.coded(0.0291, -70)], options="LeakyRelu", alpha=0.2)


def svdf(t):
    features = t.tensor((2, 3), data=np.int8([[0, 5, 127], [1, 100, 9]]), **t.coded(2**-7))
    times = t.tensor((2, 2), data=np.int16([[900, -7], [30_000, 300]]), **t.coded(2**-15, 0, "int16"))
    state = t.tensor((1, 4), isVariable=True, **t.coded(2**-10, 0, "int16"))
    inputs = t.input(1, 3, **t.coded(0.125, 3)), features, times, -1, state
    return t("SVDF", *inputs, results=[t.coded(0.125, -9)], options="SVDF", rank=1, fusedActivationFunction=1)


def before_and_after(name, write, target):
    t = Tflite()
    graph = load(t.save(write(t))).traced.module
    shape = t.graph.tensors[t.graph.inputs[0]].shape
    before, passes = lowered(torch.export.export(graph, (torch.zeros(shape),)), target)
    fix = loading.load(Selection(references=[catalog()[name].reference]))
    PassManager(fix, replace(passes.context, rounds_twice=True)).run("converted", after := eager.fork(before))
    return before, after, passes.context


def codes_off(before, after, samples):
    step = graphs.outputs(before)[0].args[1]
    pairs = zip(eager.run(before, samples), eager.run(after, samples), strict=True)
    return round(max(float((x - y).abs().max()) for (x,), (y,) in pairs) / step)


@pytest.mark.parametrize(
    ("name", "write", "target", "most"),
    [
        ("coded-softmax", softmax, U55, 1),
        ("tflite-table", leaky_relu, M55, 1),
        ("channel-linear", lambda t: linear(t, [2**-6, 2**-7], 0, "int8"), M55, 0),
        ("weight-zero-point", lambda t: linear(t, 2**-7, 200, "uint8"), M55, 0),
        ("wide-recurrence", svdf, M55, 0),
    ],
    ids=["coded-softmax", "tflite-table", "channel-linear", "weight-zero-point", "wide-recurrence"],
)
def test_golden(name, write, target, most, snapshot):
    before, after, context = before_and_after(name, write, target)
    old, new = listing(before, context), listing(after, context)
    assert f"// before {name} on {target}\n{old}\n\n// after {name} on {target}\n{new}" == snapshot
    assert codes_off(before, after, torch.randn(64, 1, 1, 3, generator=torch.manual_seed(0)) * 4) <= most


@pytest.mark.parametrize("classes", [2, 16, 17, 64, 65, 1001])
def test_a_softmax_is_within_a_code_however_many_classes_it_has(classes):
    before, after, _ = before_and_after("coded-softmax", lambda t: softmax(t, classes), U55)
    spreads = torch.linspace(0, 8, 256).view(-1, 1, 1, 1)
    assert codes_off(before, after, torch.randn(256, 1, 1, classes, generator=torch.manual_seed(0)) * spreads) <= 1
