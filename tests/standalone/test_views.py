"""Views address the elements that NumPy's do, and fusion stores only what it has to."""

import numpy as np
import pytest

from qpipe.worker.backends.standalone.views import View
from tests.npu.support import graph_of
from tests.standalone.support import Compiled


def factors(random, count):
    shape = []
    for _ in range(random.integers(0, 3)):
        shape.append(int(random.choice([size for size in range(1, count + 1) if count % size == 0])))
        count //= shape[-1]
    return [*shape, count]


def test_random_changes_of_view():
    random = np.random.default_rng(0)
    for _ in range(500):
        array = np.arange(72, dtype=np.int32).reshape(factors(random, 72))
        view = View.constant("x", "int32", array)
        for kind in random.integers(0, 4, 4):
            if kind == 0:
                order = random.permutation(array.ndim)
                array, view = array.transpose(order), view.transposed(order)
            elif kind == 1:
                axis = random.integers(array.ndim)
                array, view = np.flip(array, axis), view.reversed(axis)
            elif kind == 2:
                start = random.integers(0, array.shape) // 2
                array = array[tuple(slice(x, None) for x in start)]
                view = view.sliced(start, array.shape)
            else:
                reshaped = array.reshape(shape := factors(random, array.size))
                assert bool(view.reshaped(shape)) == np.shares_memory(array, reshaped)
                array, view = (reshaped, view.reshaped(shape)) if view.reshaped(shape) else (array, view)
            assert np.array_equal(view.values(), array)


def residual(f):
    x = f.input(1, 8, 8, 16)
    return f.relu(f.binary("ADD", x, f.relu(f.conv(x, 16, (3, 3), padding=(1, 1)))))


def attention_scores(f):
    x = f.input(1, 8, 32)
    return f.matmul(f.slice(x, (0, 0, 0), (1, 8, 16)), f.transpose(f.slice(x, (0, 0, 16), (1, 8, 16)), 0, 2, 1))


@pytest.mark.parametrize(
    ("write", "kernels", "arena"),
    [
        (residual, ["conv2d_to_add"], 2752),
        (attention_scores, ["matmul"], 256 + 64),
        (lambda f: f.reduce("SUM", f.table(f.input(32, 32)), 0), ["reduce_sum"], 1024 + 32),
        (lambda f: f.table(f.transpose(f.negate(f.input(8, 8)), 1, 0)), ["negate_table"], 128),
        (lambda f: f.table(f.reshape(f.input(8, 8), 64)), ["table"], 64),
    ],
)
def test_wide_tensors_and_views_take_no_memory(write, kernels, arena):
    facts = Compiled(graph_of(write)).facts
    assert ([call.op for call in facts.instructions()], facts.arena_bytes) == (kernels, arena)


def test_layers_that_differ_in_numbers_share_a_kernel_and_only_used_kernels_are_there():
    text = Compiled(graph_of(lambda f: f.conv(f.conv(f.input(1, 3, 3, 8), 8), 6))).text.read_text()
    counts = text.count("\nASSEMBLY "), text.count("      fully_connected_1("), text.count("_2(")
    assert (counts, "interpolate" in text) == ((1, 2, 0), False)
