"""The 32-bit forms of a RESCALE give the bits of the 64-bit one."""

import numpy as np
import pytest

from tests.npu.support import graph_of
from tests.standalone.support import M0, M4, M55, WARNINGS, Compiled, needs_qemu, rounding_twice
from tests.support import slow
from tests.zoo.tosa_layers import Layers


@pytest.mark.parametrize("core", [M4, pytest.param(M55, marks=needs_qemu), slow(M0)])
@pytest.mark.parametrize(("dtype", "twice"), [("int8", False), slow("int16", False), slow("int16", True)])
def test_rescales_on_both_sides_of_a_shift_of_32(dtype, twice, core):
    f = Layers(0, dtype)
    x, scales = f.input(1, 259), [1, 2, 3, 0.5, 0.4999, 0.25, 0.2499, 0.7, 1.3, 200.7, 2**-9, 1.1 * 2**-24, 2**-31]
    graph = f.graph(
        *(f.rescale(x, scale, *result) for scale in scales for result in (("int8", -77), ("int16", 0), ("int32", 0)))
    )
    compiled = Compiled(rounding_twice(graph) if twice else graph, core=core)
    every_code = compiled.cases()[0]._replace(inputs=[np.arange(-129, 130).astype(dtype).tobytes()])
    with compiled.emulator(core, None, *WARNINGS) as emulator:
        found = compiled.on(emulator, [every_code, *compiled.cases()])
    assert (found.fault, found.cases) == (None, 6)


def test_an_add_takes_no_64_bit_arithmetic_and_no_needless_clamp():
    def add(f):
        x = f.binary("ADD", f.input(64), f.input(64))
        return f._moved(x, f.build.clamp(x.name, -128, 127))

    kernel = Compiled(graph_of(add)).text.read_text().partition("KERNEL void add_1")[2]
    assert ("scale(" in kernel, kernel.count("clamp(")) == (False, 1)
