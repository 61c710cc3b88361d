"""Every fast kernel gives the general kernel's bits, and the reference model's, at the edges of its preconditions."""

import random
import re
from dataclasses import replace

import numpy as np
import pytest

from qpipe.worker.backends.standalone import selection
from qpipe.worker.backends.standalone.kernels import windows
from qpipe.worker.backends.standalone.kernels.loops import LoopStage
from qpipe.worker.backends.standalone.kernels.stage import CoreModel
from qpipe.worker.backends.standalone.schedule import schedule
from qpipe.worker.runtime.machine import Host, compile_for_host
from tests.standalone.support import M0, M3, M4, M55, WARNINGS, Compiled, needs_qemu, rounding_twice
from tests.support import slow
from tests.zoo.window_layers import EdgeLayers, random_layer

CORES = [M4, pytest.param(M55, marks=needs_qemu), M3, M0]


def layers_of(seed, count=12):
    """A graph of unrelated layers, each with its own input."""
    draw = random.Random(seed)
    f = EdgeLayers(seed, draw.choice(["int8", "int8", "int16"]))
    return f.graph(*(random_layer(f, draw) for _ in range(count)))


def taking(monkeypatch, pick):
    """Lets `pick` choose among all the stages of each call, of which the general one is the last."""

    def candidates(methods, core, for_flash):
        def of(call):
            shares = len(call.tensor) % 3 == 0
            return [pick([*windows.stages(call, core, shares_weights=shares), LoopStage(call, core)])]

        return [list(map(of, calls)) for calls in methods]

    monkeypatch.setattr(selection, "candidates", candidates)


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 12))])
def test_every_variant_gives_the_general_kernels_bits(seed, core, monkeypatch, tmp_path):
    compare_variants(layers_of(seed), seed, core, monkeypatch, tmp_path)


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("seed", [slow(0), slow(2)])
def test_so_does_each_that_rounds_twice(seed, core, monkeypatch, tmp_path):
    f, draw = EdgeLayers(seed, "int8"), random.Random(seed)
    graph = rounding_twice(f.graph(*(random_layer(f, draw) for _ in range(12))))
    assert "requantize_twice(" in compare_variants(graph, seed, core, monkeypatch, tmp_path).text.read_text()


def compare_variants(graph, seed, core, monkeypatch, tmp_path):
    draw = random.Random(seed)
    taking(monkeypatch, lambda stages: stages[-1])
    general = Compiled(graph, "general", M3)
    compile_for_host(general.sources, tmp_path / "general.so")
    taking(monkeypatch, lambda stages: draw.choice(stages[:-1] or stages))
    fast, cases = Compiled(graph, "fast", core), general.cases()
    compile_for_host(fast.sources, tmp_path / "twins.so")
    expected = general.results(Host(tmp_path / "general.so"), cases)
    with fast.emulator(core, None, *WARNINGS) as emulator:
        found = fast.on(emulator)
        assert found.fault is None
        assert fast.results(emulator, cases) == expected
    assert fast.results(Host(tmp_path / "twins.so"), cases) == expected
    return fast


@pytest.mark.parametrize("core", [M4, M55])
def test_those_layers_reach_every_variant(core):
    model, seen = CoreModel(core, "mve" if core == M55 else "dsp"), set()
    for seed in range(12):
        for call in schedule(layers_of(seed).main).calls:
            for stage in windows.stages(call, model, shares_weights=False):
                seen |= {stage.layer.kind, getattr(stage, "layout", "pool")}
                if kernel := getattr(stage, "microkernel", None):
                    scale = kernel.requantization
                    seen |= {f"{getattr(kernel, 'bits', 8)} bits", *(["lift"] if scale.lift else [])}
                    seen |= {
                        *(["sums"] if scale.keeps_sums else []),
                        *(["loop"] if getattr(kernel, "repeats", 0) else []),
                    }
    kinds, layouts = {"conv", "depthwise", "sum", "max"}, {"direct", "strip", "band", "patches", "pool"}
    assert seen == {*kinds, *layouts, "2 bits", "4 bits", "8 bits", "lift", "sums", "loop"}


def linear(weights, bias=0, scale=2**-16, dtype="int8"):
    """Six pixels through a matrix, whose input has the zero point 0."""
    f = EdgeLayers(0, dtype)
    x = replace(f.input(1, 2, 3, np.shape(weights)[1]), zero=0)
    return f.graph(f.exact_conv(x, np.array(weights), bias, scale))


def formats(graph, core=M4):
    compiled = Compiled(graph, core=core)
    found = compiled.emulated(core)
    assert (found.fault, found.cases) == (None, 5)
    return set(re.findall(r"with (\S+) weights", compiled.text.read_text()))


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([5, 9, 100, 1], [-128, 3, 127, 7], "paired"),
        ([-5, 9, -100, 1], [-128, 3, 127, 7], "paired"),  # by negating the second
        ([-5, 9, 100, 1], [-128, -128, 127, 7], "8-bit"),  # which the next weight then does not allow
        ([-8, 7, 0, 1], [7, -8, 1, 2], "4-bit"),
        ([-8, 8, 0, 1], [7, -8, 1, 2], "paired"),
        ([-2, 1, 0, 1], [1, -2, 1, -1], "2-bit"),
    ],
)
def test_the_weights_decide_their_format(first, second, expected):
    assert formats(linear([first, second], scale=2**-8)) == {expected}


@pytest.mark.parametrize(
    ("second", "expected"), [([-127, 3, 127, 7], "paired"), ([-128, 3, 127, 7], "8-bit"), ([-8, 3, 1, 7], "4-bit")]
)
def test_so_they_do_where_sums_are_rounded_twice(second, expected):
    assert formats(rounding_twice(linear([[-5, 7, -2, 1], second], scale=0.0123))) == {expected}


@pytest.mark.parametrize(("depth", "expected"), [(513, "paired"), (515, "8-bit")])
def test_paired_sums_have_23_bits(depth, expected):
    assert formats(linear(np.full((2, depth), 127))) == {expected}


@pytest.mark.parametrize("core", CORES[:3])
@pytest.mark.parametrize(("bias", "expected"), [(-(2**18), {"8-bit"}), (-(2**18) - 1, set())])
def test_sums_of_halfwords_have_31_bits(core, bias, expected):
    """At the first bias, the lowest input takes the sum to exactly -2 ** 31."""
    assert formats(linear([[127] * 515 + [123]] * 2, bias, dtype="int16"), core) == expected


@pytest.mark.parametrize("core", CORES[:3])
def test_a_dead_channel_does_not_cost_the_layer_its_kernel(core):
    graph = linear([[100, -90, 3], [100, 50, -7]], bias=[0, 2**31 - 2**16], scale=[2**-8, 2**-27])
    assert formats(graph, core)


@pytest.mark.parametrize(("bits", "most"), [(4, 0.6), (2, 0.35)])
def test_narrow_weights_are_packed(bits, most):
    def constants(bits):
        weights = np.random.default_rng(0).integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (16, 128))
        return sum(x.kernel.parts[0].weight_bytes for x in Compiled(linear(weights, scale=2**-8)).facts.instructions())

    assert constants(bits) < most * constants(8)


def test_calls_with_the_same_weights_and_other_scales_store_them_once():
    f, weights = EdgeLayers(), np.random.default_rng(0).integers(-127, 128, (16, 256))
    graph = f.graph(*(f.exact_conv(f.input(1, 1, 1, 256), weights, 0, 2.0**-shift) for shift in (10, 11, 12)))
    compiled = Compiled(graph)
    assert sum(x.kernel.parts[0].weight_bytes for x in compiled.facts.instructions()) < 1.2 * weights.size
    assert compiled.emulated().fault is None
