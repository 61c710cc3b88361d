"""Every rewrite that a repair may choose gives the result of the graph that it replaces."""

import numpy as np
import pytest

from qpipe.worker.backends.ethos_u.vela import rewrites
from qpipe.worker.backends.ethos_u.vela.comparison import random_cases
from qpipe.worker.backends.tosa import reference_model
from qpipe.worker.backends.tosa.graph import Graph
from tests.npu.support import graph_of


def layers(f):
    x = f.conv(f.input(1, 5, 6, 3), 40, (3, 3), padding=(1, 1))
    y = f.transposed_conv(f.depthwise(x, 1, (3, 3), padding=(1, 1)), 20, (3, 3), out_pad=(-1, 0, 0, -1))
    rows = f.reshape(y, 120, 20)
    return f.binary("ADD", rows, f.reduce("MAX", rows, 1))


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_rewrites_keep_the_result(dtype):
    graph = Graph.read(graph_of(layers, dtype=dtype).serialized())
    (case,) = random_cases(graph.main, 1)
    expected = reference_model.run(graph.serialized(), case)
    options = list(rewrites.around(graph.main, graph.main.computations))
    for rewrite in options:
        other = rewrites.rewritten(graph, [rewrite])
        assert len(other.main.computations) > len(graph.main.computations)
        assert np.array_equal(reference_model.run(other.serialized(), case), expected), rewrite.description
    described = " ".join(rewrite.description for rewrite in options)
    assert all(kind in described for kind in (*rewrites.COPIES.values(), "a PAD", "a SLICE", "in groups"))
