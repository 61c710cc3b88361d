"""Each pass on a TOSA graph keeps the same results on the reference model, and saves Vela something somewhere."""

from pathlib import Path

import numpy as np
import pytest

from qpipe.fixes.catalog import catalog
from qpipe.worker.backends.ethos_u.interpreter.blob import Blob
from qpipe.worker.backends.ethos_u.vela import comparison
from qpipe.worker.backends.ethos_u.vela.compiler import Vela
from qpipe.worker.backends.tosa import reference_model
from qpipe.worker.backends.tosa.graph import Graph
from qpipe.worker.backends.tosa.rewriting import TosaModule
from tests.npu.support import U55, U85, graph_of, manager, trials
from tests.zoo import random_tosa

PASSES = [name for name, fix in catalog().items() if fix.point == "compiled"]


def planes(f):
    return f.conv(f.transpose(f.input(1, 3, 24, 32), 0, 2, 3, 1), 16, (3, 3), padding=(1, 1))


def normalized_planes(f):
    pixels = f.reshape(f.transpose(f.input(1, 3, 24, 32), 0, 2, 3, 1), 1, 24, 2, 48)
    return f.conv(f.reshape(f.depthwise(pixels, 1, (1, 1)), 1, 24, 32, 3), 16, (3, 3), padding=(1, 1))


def narrow(f):
    return f.depthwise(f.conv(f.input(1, 41, 1, 16), 32, (3, 1), padding=(1, 0)), 1, (3, 3), padding=(1, 1))


def strided(f):
    return f.conv(f.input(1, 24, 24, 2), 32, (3, 5), (2, 2), (1, 2))


def residual(f):
    x = f.conv(f.input(1, 32, 32, 3), 16, (3, 3), padding=(1, 1))
    x = f.binary("ADD", x, f.conv(f.conv(x, 16, (3, 3), padding=(1, 1)), 16, (3, 3), padding=(1, 1)))
    shortcut = f.conv(f.slice(x, (0, 0, 0, 0), (1, 31, 31, 16)), 16, (1, 1), (2, 2))
    return f.binary("ADD", shortcut, f.conv(x, 16, (3, 3), (2, 2), (1, 1)))


def branches(f):
    x = f.input(1, 16, 16, 16)
    return f.binary("ADD", f.conv(f.conv(f.conv(x, 128), 128), 32), f.conv(x, 32))


def patches(f):
    return f.conv(f.input(1, 32, 32, 3), 16, (8, 8), (8, 8))


def row_maximum(f):
    return f.reduce("MAX", f.input(2, 48, 40), 2)


def keys(f):
    by_channel = f.transpose(f.conv(f.input(1, 1, 40, 32), 32), 0, 3, 1, 2)
    return f.matmul(f.input(2, 40, 16), f.reshape(by_channel, 2, 16, 40))


def conversions(f):
    return f.concat(1, f.rescale(f.input(1, 16, 16, 16, dtype="int16"), 0.011), f.input(1, 1, 16, 16))


def equal_scales(f):
    return f.binary("SUB", f.input(1, 8, 8, 16), f.input(1, 8, 8, 16), ratio=1)


def cycles(stream):
    return stream.estimate.cycles


def scratch(stream):
    return Blob.read(stream.blob).scratch_bytes


GAINS = {
    "input-layer": (normalized_planes, U85, cycles),
    "transposing-convolution": (planes, U85, cycles),
    "exchanged-axes": (narrow, U55, cycles),
    "folded-stride": (strided, U55, cycles),
    "patch-stride": (patches, U85, cycles),
    "row-maximum": (row_maximum, U85, cycles),
    "key-layout": (keys, U85, cycles),
    "elementwise-conversion": (conversions, U55, cycles),
    "equal-summands": (equal_scales, U55, cycles),
    "unsliced-input": (residual, U55, scratch),
    "row-bands": (residual, U85, scratch),
    "operand-order": (branches, U85, scratch),
}


def applied_to(graph, names):
    (passes := manager(names, "u55", "u85")).run("compiled", module := TosaModule(graph.serialized()))
    return module.serialized(), {repair.fix for repair in passes.repairs}


@pytest.mark.parametrize("name", PASSES)
def test_a_pass_is_exact_and_saves_something(name, snapshot):
    layers, target, figure = GAINS[name]
    graph = Graph.read(graph_of(layers).serialized())
    flags = random_tosa.vela_flags(target, None, *(["--optimise=Size"] if figure is scratch else []))
    vela, (other, _) = Vela(flags, Path()), applied_to(graph, [name])
    assert str(Graph.read(other).main) == snapshot
    stream = vela.compile(other)
    assert comparison.fault(stream, Graph.read(other).main, trials(graph, flags).expected) is None
    assert figure(stream) < figure(vela.estimate(graph.serialized()))


def test_random_graphs_keep_their_results():
    changed = set()
    for seed in range(60):
        graph = Graph.read(random_tosa.draw(seed).graph.serialized())
        other, names = applied_to(graph, PASSES)
        changed |= names
        for case in comparison.completed(graph.serialized(), comparison.random_cases(graph.main, 1)) if names else ():
            count = len(graph.main.inputs)
            assert all(map(np.array_equal, reference_model.run(other, case[:count]), case[count:])), (seed, names)
    assert changed >= {"equal-summands", "exchanged-axes", "operand-order", "row-bands"}
