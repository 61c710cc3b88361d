"""Builds quantized files, and compares their programs with their runtimes."""

import json
from pathlib import Path

import numpy as np

import qpipe
from qpipe.outputs.finished import infer
from qpipe.pipeline.session import Session
from tests.standalone.support import M4, standalone
from tests.support import slow
from tests.worker.importing import load, on_the_runtime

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
