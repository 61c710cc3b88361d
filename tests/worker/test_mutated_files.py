"""A file with a few wrong bytes gives a clear error, or a graph that computes what its runtime does."""

import random
import resource
from collections import Counter

import pytest
import torch

from qpipe.errors import UsageError
from qpipe.host.children import Child
from qpipe.worker.frontend import files
from qpipe.worker.ir import eager, graphs
from tests.quantized_files import M55, built, codes_off, random_codes, residual_network
from tests.support import fired
from tests.worker.importing import load, onnx_classifier, tflite_classifier

pytestmark = pytest.mark.slow

MUTATIONS, MOST_SECONDS, MOST_BYTES = 150, 600, 6 << 30
BUILDS = 16


def outcome(file):
    try:
        imported = load(file)
    except UsageError:
        return "refused"
    module = imported.traced.module
    inputs = [torch.randn(x.shape).to(x.dtype) for x in map(graphs.value, module.graph.find_nodes(op="placeholder"))]
    (actual,) = eager.run(module, [inputs])
    try:
        (expected,) = files.on_the_runtime(imported.runtime, imported.whole(), [inputs])
    except files.RuntimeRefusal:
        return "not compared"
    for wanted, got in zip(expected, actual, strict=True):
        if (wanted.abs() < 1e30).all():  # what overflows is clamped by some kernels
            torch.testing.assert_close(got, wanted, rtol=0, atol=1e-3 * float(wanted.abs().max()) + 1e-6)
    return "right"


def mutated(original, seed):
    rng, data = random.Random(seed), bytearray(original)
    for at in rng.sample(range(len(data)), rng.randint(1, 3)):
        data[at] = rng.choice([0, 255, data[at] ^ 1 << rng.randrange(8), (data[at] + 1) % 256])
    return data


def outcomes(file):
    resource.setrlimit(resource.RLIMIT_CPU, (MOST_SECONDS, MOST_SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    original, found = file.read_bytes(), Counter()
    for seed in range(MUTATIONS):
        file.write_bytes(mutated(original, seed))
        try:
            found[outcome(file)] += 1
        except Exception as error:
            found[f"seed {seed}: {error!r}"[:300]] += 1
    return found


@pytest.mark.parametrize("write", [onnx_classifier, tflite_classifier])
def test_a_mutated_file_is_refused_or_right(write):
    file = write()
    with Child(lambda: outcomes(file)) as child:
        child.send()
        found = child.receive()
    assert {"refused", "right"} <= found.keys() <= {"refused", "right", "not compared"}


def test_a_mutated_quantized_file_is_refused_reported_or_right():
    """Its graph only simulates integers, so this takes whole builds."""
    original, found = (file := residual_network()).read_bytes(), set()
    for seed in range(BUILDS):
        file.write_bytes(mutated(original, seed))
        try:
            report = built(file, M55)
        except UsageError:
            found.add("refused")
            continue
        if report.passed and "export-mismatch" not in fired(report):
            assert max(codes_off(report, file, random_codes("int8", 16, 1, 8, 8, 3))) <= 2, seed
            found.add("right")
    assert found == {"refused", "right"}
