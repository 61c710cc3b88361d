"""Builds quantized files, and compares their programs with their runtimes."""

import json
from pathlib import Path

import numpy as np

import qpipe
from qpipe.outputs.finished import infer
from qpipe.pipeline.session import Session
from tests.standalone.support import M4, standalone
from tests.support import slow
from tests.worker.importing import Tflite, load, normal, on_the_runtime

U55, M55 = "ethos-u55-128", "cortex-m55"
TARGETS = [slow(U55), slow(M55), slow(standalone(M4))]


def random_codes(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(sum(shape)).integers(limits.min + 1, limits.max, shape, dtype, endpoint=True)


def built(file, target, **keys):
    Path("spec.yaml").write_text(json.dumps({"qpipe": 1, "model": str(file), "target": target, **keys}))
    return qpipe.build("spec.yaml")


def codes_off(report, file, x):
    """Gives the greatest distance from the runtime for each output, on inputs as the file has them."""
    imported = load(file)
    ports = imported.traced.ports
    (codes,) = ports.inputs.values()
    np.savez("inputs.npz", x)
    with Session() as session:
        program = Path(report.pte.path if report.pte else report.folder)
        actual = infer(program, Path("inputs.npz"), None, bool(codes), session).outputs.values()
    expected = map(np.stack, zip(*on_the_runtime(imported, *([row] for row in x)), strict=True))
    steps = [1 if codes else step for step in ports.steps]
    return [
        round(np.abs(y.astype(float) - z.reshape(y.shape)).max() / step)
        for y, z, step in zip(expected, actual, steps, strict=True)
    ]


def residual_network(dtype="int8", classes=20):
    """Has the weights of a converter of today for int8, and for uint8 those of an old one. Gives its logits too."""
    t, shift = Tflite(), 128 * (dtype == "uint8")

    def layer(kind, x, before, shape, after, axis=0, **options):
        scales = 0.0031 * (1 + np.arange(1 if shift else shape[axis]) / 7)
        weight = t.tensor(shape, data=random_codes(dtype, *shape), **t.coded(scales, shift and 101, dtype, axis))
        bias = np.int32(normal(shape[axis]) * 900)
        inputs = x, weight, t.tensor(bias.shape, data=bias, **t.coded(scales * before, 0, "int32"))
        return t(kind, *inputs, results=[after], **options)

    def codes(scale, zero_point):
        return t.coded(scale, zero_point + shift, dtype)

    window = {"strideH": 1, "strideW": 1}
    x = t.input(1, 8, 8, 3, **codes(0.02, 3))
    x = layer(
        "CONV_2D", x, 0.02, (8, 3, 3, 3), codes(0.0313, -128), options="Conv2D", fusedActivationFunction=1, **window
    )
    y = layer(
        "DEPTHWISE_CONV_2D",
        x,
        0.0313,
        (1, 3, 3, 8),
        codes(0.0571, 9),
        3,
        options="DepthwiseConv2D",
        depthMultiplier=1,
        **window,
    )
    x = t("ADD", x, y, results=[codes(0.0647, -20)], options="Add")
    pool = {"padding": 1, "strideH": 2, "strideW": 2, "filterHeight": 2, "filterWidth": 2}
    x = t("AVERAGE_POOL_2D", x, results=[codes(0.0647, -20)], options="Pool2D", **pool)
    x = t("MEAN", x, [1, 2], results=[codes(0.04, -60)], options="Reducer")
    logits = layer("FULLY_CONNECTED", x, 0.04, (classes, 8), codes(0.09, 5), options="FullyConnected")
    return t.save([logits, t("SOFTMAX", logits, results=[codes(1 / 256, -128)], options="Softmax", beta=1)])
