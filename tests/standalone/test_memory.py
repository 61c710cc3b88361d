"""Results lie over their operands, and chains run row by row, in less RAM and with the same bits."""

import random

import pytest

from qpipe.checks import memory_plan
from qpipe.facts.packing import Allocation, pack
from qpipe.worker.backends.standalone.schedule import schedule
from tests.npu.support import graph_of
from tests.standalone.support import M0, M4, M55, WARNINGS, Compiled, needs_qemu
from tests.support import slow
from tests.zoo.tosa_layers import Layers
from tests.zoo.window_layers import random_network

SAME = {"kernel": (3, 3), "padding": (1, 1)}


def networks(seed):
    f = Layers(seed, "int16" if seed % 5 == 4 else "int8")
    return f.graph(random_network(f, random.Random(seed)))


def residual(f):
    x = f.conv(f.input(1, 32, 32, 1), 16, **SAME)
    x = f.binary("ADD", x, f.conv(f.conv(x, 16, **SAME), 16, **SAME))
    return f.pool(x, "AVG", (32, 32))


def right(graph, core=M4, **tuning):
    compiled = Compiled(graph, core=core, **tuning)
    assert compiled.emulated(core, None, *WARNINGS).fault is None
    assert list(memory_plan._faults(compiled.facts.main)) == []
    return compiled.facts


def parts(facts):
    return [len(call.kernel.parts) for call in facts.instructions()]


@pytest.mark.parametrize("seeds", [range(3), *(slow(range(start, start + 8)) for start in range(3, 43, 8))], ids=str)
@pytest.mark.parametrize("core", [M4, pytest.param(M55, marks=needs_qemu), slow(M0)])
def test_random_networks_by_rows(seeds, core):
    found = [right(networks(seed), core, optimise="size") for seed in seeds]
    assert any(max(parts(facts)) > 2 for facts in found)


def test_a_row_of_layers_of_one_size_needs_room_for_one_tensor():
    def separable(f):
        x = f.input(1, 16, 16, 32)
        for _ in range(3):
            x = f.conv(f.depthwise(x, 1, **SAME), 32)
        return x

    assert right(graph_of(separable)).arena_bytes == 16 * 16 * 32 + 3 * 18 * 32  # and a band of three rows


def test_a_pool_is_fused_into_its_producer():
    facts = right(graph_of(lambda f: f.pool(f.conv(f.input(1, 32, 32, 1), 32, **SAME), "MAX", (2, 2), (2, 2))))
    assert (parts(facts), facts.arena_bytes < 32 * 32 * 32 / 2.5) == ([2], True)


def test_a_residual_block_and_a_global_pool_need_only_rows():
    facts = right(graph_of(residual), optimise="size")
    assert (parts(facts), facts.arena_bytes < 32 * 32 * 16 / 2) == ([5], True)


def test_a_limit_gets_what_fits_and_gives_up_no_more():
    graph = graph_of(residual)
    sizes = [Compiled(graph, arena_bytes=limit).facts.arena_bytes for limit in (1 << 20, 24_000, 9_000, 1)]
    assert sizes[0] > 24_000 >= sizes[1] > 9_000 >= sizes[2] >= sizes[3]
    assert sizes[3] == Compiled(graph, optimise="size").facts.arena_bytes


@pytest.mark.parametrize(
    ("before", "calls"),
    [
        (lambda f, x: f.pad(x, 0, 0, 0, 1, 2, 1, 0, 0), 1),
        (lambda f, x: f.transpose(f.pad(f.transpose(x, 0, 3, 1, 2), 0, 0, 0, 0, 2, 0, 0, 1), 0, 2, 3, 1), 1),
        (lambda f, x: f.slice(x, (0, 0, 0, 0), (1, 7, 7, 4)), 1),
        (lambda f, x: f.slice(x, (0, 1, 0, 0), (1, 7, 7, 4)), 2),
        (lambda f, x: f.pad(x, 0, 0, 0, 0, 0, 0, 1, 0), 3),
    ],
)
def test_pads_and_slices_fold_into_a_convolution(before, calls):
    graph = graph_of(lambda f: f.conv(before(f, f.input(1, 8, 8, 4)), 4, (3, 3)))
    assert len(schedule(graph.main).calls) == calls
    right(graph)


def test_a_slice_stays_if_the_window_pads_its_end():
    right(graph_of(lambda f: f.conv(f.slice(f.input(1, 8, 8, 4), (0, 0, 0, 0), (1, 7, 7, 4)), 4, **SAME)))


def test_the_packer_keeps_a_lead():
    assert pack([Allocation(96, [1]), Allocation(128, [0], leads={0: 48})], 0) == ([48, 0], 144)


def test_the_check_of_the_plan_notices_a_result_that_leads_by_too_little():
    method = Compiled(graph_of(lambda f: f.conv(f.input(1, 8, 8, 8), 16))).facts.main
    (call,) = method.instructions
    late = call.model_copy(update={"kernel": call.kernel.model_copy(update={"leads": [call.reads[0].offset + 1]})})
    (fault,) = memory_plan._faults(method.model_copy(update={"instructions": [late]}))
    assert "overlaps input 0" in fault[1]
