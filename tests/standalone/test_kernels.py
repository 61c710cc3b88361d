"""Generated kernels give the reference model's results, and the comparison notices when one does not."""

import re

import numpy as np
import pytest

from qpipe.host import qemu
from qpipe.worker.backends.standalone import joining
from qpipe.worker.backends.standalone.comparison import Case
from qpipe.worker.runtime.machine import Host, compile_for_host
from tests.npu.support import graph_of
from tests.standalone.support import M0, M4, M55, Compiled, needs_qemu, random_graph
from tests.support import slow
from tests.zoo.tosa_kernels import GRAPHS

CORES = [M4, pytest.param(M55, marks=needs_qemu), slow(M0)]


def pytest_generate_tests(metafunc):
    if "seeds" in metafunc.fixturenames:
        first, end = map(int, (metafunc.config.getoption("graphs") or "0:120").split(":"))
        tens = [range(start, start + 10) for start in range(first, end, 10)]
        metafunc.parametrize("seeds", [tens[0], *map(slow, tens[1:])], ids=lambda seeds: str(seeds[0]))


def test_random_graphs(seeds):
    """For a long run: make test ARGS="tests/standalone/test_kernels.py --slow --graphs 0:2000"."""
    cores = {seed: (M4, M0, M55 if qemu.version() else M4)[seed % 3] for seed in seeds}
    found = {seed: Compiled(random_graph(seed), f"c{seed}", core).emulated(core) for seed, core in cores.items()}
    assert {seed: x.fault for seed, x in found.items() if x.fault} == {}
    assert sum(bool(x.cases) for x in found.values()) >= 7, "the reference model has to give results"


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("kind", GRAPHS)
def test_every_kernel(kind, core):
    found = Compiled(GRAPHS[kind](), core=core).emulated(core)
    assert (found.fault, found.cases) == (None, 5)


def test_those_graphs_have_every_operator():
    seen = {operator.op for make in GRAPHS.values() for operator in make().main.operators}
    # The first two have no kernel, and test_selections.py and test_spectrogram.py cover the third's.
    assert joining.COMPILED - seen == {"IDENTITY", "SLICE", "CUSTOM"}


@pytest.mark.slow
@pytest.mark.parametrize("kind", GRAPHS)
def test_a_fault_in_any_one_kernel_is_found(kind, tmp_path):
    """Each kernel in turn gets one of its results slightly wrong."""
    compiled = Compiled(GRAPHS[kind]())
    text = compiled.text.read_text()
    kernels = list(
        re.finditer(
            r"KERNEL \w+ (\w+)_\d{1,3}\([^)]*?(\w+)\* output\b.*?\{\n(.*?)\n(  return 0;\n)?\}\n", text, re.DOTALL
        )
    )
    for number, kernel in reversed(list(enumerate(kernels))):
        change = "+= 0.5f + *victim * *victim" if kernel[2] == "float" else "^= 3" if kind == "float" else "^= 1"
        body = f"{kernel[2]}* victim = output;\n{kernel[3]}\nif (planted == {number}) *victim {change};"
        text = text[: kernel.start(3)] + body + text[kernel.end(3) :]
    compiled.text.write_text(f"static int planted;\nvoid plant(int number) {{ planted = number; }}\n{text}")
    compile_for_host(compiled.sources, tmp_path / "host.so")
    host = Host(tmp_path / "host.so")
    for number, kernel in enumerate(kernels):
        host.call("plant", number)
        assert (fault := compiled.on(host).fault) and "is wrong" in fault.problem, kernel[1]
    assert len(kernels) >= len({call.op for call in compiled.facts.instructions()})


def table_of(size):
    return Compiled(graph_of(lambda f: f.table(f.input(size))))


@pytest.mark.parametrize("core", CORES[:2])
@pytest.mark.parametrize(
    ("statement", "problem"),
    [
        ("output[size_i] = 0;", "memory 0 bytes past the end of the arena"),
        ("(void)((volatile int8_t*)output)[size_i];", "memory 0 bytes past the end of the arena"),
        ("(void)((volatile int8_t*)output)[-1];", "memory 1 bytes before the arena"),
        ("(void)((volatile const int8_t*)table)[256];", "the address 0x61000100"),
        ("*(volatile int8_t*)table = 0;", "the address 0x61000000"),
        ("(void)*(volatile int8_t*)4;", "the address 0x00000004"),
    ],
)
def test_an_access_outside_the_program_is_a_fault(core, statement, problem):
    compiled = table_of(96)
    compiled.edit("  for (int32_t i", f"  {statement}\n  for (int32_t i")
    assert problem in compiled.emulated(core).fault.problem


def test_a_result_that_depends_on_what_the_arena_held_is_a_fault():
    compiled = Compiled(graph_of(lambda f: f.pool(f.input(1, 4, 4, 8), "MAX", (4, 4))))
    compiled.edit("result = 0x80808080u;", "result = output[c] < -100 ? 0x7f7f7f7fu : 0x80808080u;")
    assert "change with what the arena held" in compiled.emulated().fault.problem


def test_a_kernel_that_does_not_end_is_a_fault():
    compiled = table_of(4)
    compiled.edit("  for (int32_t i", "  for (volatile int more = 1; more;) continue;\n  for (int32_t i")
    assert "it does not end" in compiled.emulated().fault.problem


def test_an_unaligned_access_is_a_fault_where_the_core_cannot_make_it():
    compiled = table_of(2048)
    compiled.edit(
        "  for (int32_t i",
        "  int32_t* volatile odd = (void*)(output + 1);\n  *(volatile int32_t*)odd;\n  for (int32_t i",
    )
    assert (compiled.emulated(M4).fault, "it faults" in compiled.emulated(M0).fault.problem) == (None, True)


@pytest.mark.parametrize("index", [-1, 5])
def test_an_index_out_of_range_is_refused_and_not_followed(index):
    compiled = Compiled(graph_of(lambda f: f.gather(f.constant(1, 5, 4), f.input(1, 1, dtype="int32"))))
    with compiled.emulator() as emulator:
        found = compiled.on(emulator, [Case("forward", [np.int32(x).tobytes()]) for x in (4, index)])
    assert (found.cases, found.fault.problem) == (1, "an index is out of range on a real sample")


def test_linking_needs_no_cache_folder(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ZIG_GLOBAL_CACHE_DIR", str(tmp_path / "file" / "zig"))
    assert table_of(4).emulated().fault is None
