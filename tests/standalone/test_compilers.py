"""The generated C is clean, and gives the same bits under every compiler and on another architecture."""

import io
import random
import subprocess
from pathlib import Path

import pytest
import unicorn
from elftools.elf.elffile import ELFFile
from unicorn import riscv_const

from qpipe.host import clang
from qpipe.worker.backends.standalone.device.cpus import CPUS
from qpipe.worker.runtime.machine import HEADERS, Processor
from tests.firmware.toolchain import output, tool
from tests.standalone.support import M0, M3, M4, M55, WARNINGS, Compiled, needs_qemu, random_graph
from tests.zoo.tosa_kernels import GRAPHS
from tests.zoo.window_layers import EdgeLayers, random_layer, random_network

pytestmark = pytest.mark.slow
GCC = "arm-none-eabi-gcc"
MAIN = """
#include <stdio.h>
#include <stdlib.h>
#include "model_api.h"

int main(void) {
  /* From the heap, where AddressSanitizer knows both of its ends. */
  const model_memory_t memory = {aligned_alloc(16, MODEL_ARENA_SIZE), MODEL_ARENA_SIZE, NULL, 0, NULL, 0};
  if (model_init_with(&memory)) return 1;
  while (%s) {
    if (model_run()) return 1;
    %s
  }
  free(memory.arena);
  return 0;
}
"""


def without_libm(graph):
    """Libraries differ in the last bit."""
    block, of_libm = graph.main, ("COS", "ERF", "EXP", "LOG", "POW", "SIGMOID", "SIN", "TANH")
    return graph.with_main(block.giving([x for x in block.outputs if block.producers[x].op not in of_libm]))


@pytest.mark.parametrize("core", [M4, pytest.param(M55, marks=needs_qemu)])
@pytest.mark.parametrize("kind", GRAPHS)
def test_every_compiler_and_level_gives_the_same_bits_without_a_warning(kind, core):
    tool(GCC, "--version")
    compiled, found = Compiled(without_libm(GRAPHS[kind]()), core=core), []
    for compiler in (None, GCC):
        for level in ("-O0", "-O2", "-Os"):
            # In GNU's dialect, GCC would fuse multiplications with additions.
            with compiled.emulator(core, compiler, level, "-std=gnu99", *WARNINGS) as emulator:
                found.append(compiled.results(emulator))
    assert all(other == found[0] for other in found)


@pytest.mark.parametrize("core", [M0, M3, M4, pytest.param(M55, marks=needs_qemu)])
@pytest.mark.parametrize("compiler", [None, GCC])
def test_the_assembly_builds_at_every_level_with_or_without_a_frame_pointer(compiler, core):
    tool(GCC, "--version")
    f, draw = EdgeLayers(), random.Random(0)
    graph = f.graph(random_network(f, draw), *(random_layer(f, draw) for _ in range(10)))
    compiled, found = Compiled(graph, core=core, optimise="size"), []
    for flags in ("-O0", "-O1 -fomit-frame-pointer", "-O3 -fno-omit-frame-pointer", "-Os -fno-omit-frame-pointer"):
        with compiled.emulator(core, compiler, *flags.split(), *WARNINGS) as emulator:
            found.append(compiled.results(emulator))
    assert all(other == found[0] for other in found)
    assert compiled.emulated(core, compiler).fault is None


def test_a_compiler_without_the_extension_takes_the_twins_and_says_so():
    tool(GCC, "--version")
    compiled = Compiled(GRAPHS["int8"](), core=M55)
    assert compiled.emulated(M4, GCC).fault is None
    assert "several times slower" in tool(GCC, "-mcpu=cortex-m55", "-fsyntax-only", compiled.text).stderr


@pytest.mark.parametrize("core", CPUS)
def test_every_core_runs_float_and_integer_kernels(core):
    if not CPUS[core].unicorn:
        tool("qemu-system-arm", "--version")
    name, _, without = core.partition("+")
    for kind in ("float", "int16"):
        found = Compiled(GRAPHS[kind](), kind, name, "scalar" if without else None).emulated(core, None, *WARNINGS)
        assert (found.fault, found.cases) == (None, 5)


def test_newlibs_functions_are_within_the_tolerance():
    tool(GCC, "--version")
    assert Compiled(GRAPHS["float"]()).emulated(M0, GCC, *WARNINGS).fault is None


@pytest.mark.parametrize("kind", [*GRAPHS, *range(6), M3, M4, M55])
def test_the_sanitizers_find_nothing(kind):
    if kind in CPUS:
        f, draw = EdgeLayers(1), random.Random(1)
        graph = f.graph(random_network(f, draw), *(random_layer(f, draw) for _ in range(20)))
        compiled = Compiled(graph, core=kind, optimise="size")
    else:
        compiled = Compiled(GRAPHS[kind]() if kind in GRAPHS else random_graph(kind))
    method = compiled.facts.main
    reads = (f"fread(model_input_{at}(), MODEL_INPUT_{at}_BYTES, 1, stdin)" for at in range(len(method.inputs)))
    writes = (f"fwrite(model_output_{at}(), MODEL_OUTPUT_{at}_BYTES, 1, stdout);" for at in range(len(method.outputs)))
    Path("main.c").write_text(MAIN % (" && ".join(reads), "\n".join(writes)))
    checks = "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"
    output("gcc", "-O1", *WARNINGS, *checks, "-Ic", "main.c", *compiled.sources, "-lm", "-o", "main")
    inputs = b"".join(data for case in compiled.cases() for data in case.inputs)
    ran = subprocess.run(["./main"], input=inputs, capture_output=True)
    assert (ran.returncode, ran.stderr.decode()) == (0, "")
    assert len(ran.stdout) == 5 * sum(x.bytes for x in method.outputs)


class RiscV(Processor):
    name = "an RV32IMC"

    def __init__(self, sources):
        flags = "--target=riscv32-none-elf", "-march=rv32imc", "-mabi=ilp32", "-mno-relax", f"-isystem{HEADERS}"
        clang.run(clang.command(*flags, *clang.C_FLAGS, *WARNINGS, "-c", *map(str, sources)), Path())
        target = "-target", "riscv32-freestanding", "-mcpu=generic_rv32+m+c", "-Wl,-e,model_run", "-Wl,--no-gc-sections"
        clang.run(clang.link_command(*target, *sorted(map(str, Path().glob("*.o"))), "-o", "rv32.elf"), Path())
        elf = ELFFile(io.BytesIO(Path("rv32.elf").read_bytes()))
        self.symbols = {x.name: x["st_value"] for x in elf.get_section_by_name(".symtab").iter_symbols()}
        self.engine = unicorn.Uc(unicorn.UC_ARCH_RISCV, unicorn.UC_MODE_RISCV32)
        self.engine.mem_map(0, 1 << 24)
        for segment in elf.iter_segments("PT_LOAD"):
            self.write(segment["p_vaddr"], segment.data())

    def has(self, function):
        return function in self.symbols

    def read(self, address, size):
        return bytes(self.engine.mem_read(address, size))

    def write(self, address, data):
        self.engine.mem_write(address, data)

    def call(self, function, *arguments):
        registers = (getattr(riscv_const, f"UC_RISCV_REG_{name}") for name in ("SP", "RA", "A0", "A1"))
        for register, value in zip(registers, (1 << 24, 0x100, *arguments), strict=False):
            self.engine.reg_write(register, value)
        self.engine.emu_start(self.symbols[function], 0x100)
        return self.engine.reg_read(riscv_const.UC_RISCV_REG_A0)


@pytest.mark.parametrize("kind", GRAPHS)
def test_it_runs_right_on_risc_v(kind):
    compiled = Compiled(without_libm(GRAPHS[kind]()))
    found = compiled.on(RiscV(compiled.sources))
    assert (found.fault, found.cases) == (None, 5)
