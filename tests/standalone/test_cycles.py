"""Instructions are counted exactly, sorted into the right classes, and cost what the manual says."""

import io
from dataclasses import astuple, fields
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from qpipe.host import clang
from qpipe.worker.backends.standalone.device import cycles, linking, thumb
from qpipe.worker.backends.standalone.device.cpus import CPUS
from qpipe.worker.backends.standalone.device.on_qemu import Qemu
from qpipe.worker.backends.standalone.device.on_unicorn import Unicorn
from tests.standalone.support import M4, M55, needs_qemu
from tests.support import ROOT

CLASSES = {
    "SIMPLE": "adds r0, #1; add.w r0, r1, r2, lsl #2; ssat r0, 8, r1; sxtb16 r0, r1; it eq; moveq r0, r1; sub sp, #8",
    "MULTIPLY": "muls r0, r1; mul r8, r1, r2; smulbb r0, r1, r2",
    "MULTIPLY_ADD": "mla r0, r1, r2, r3; smlad r0, r1, r2, r3; smmla r0, r1, r2, r3",
    "LONG_MULTIPLY": "smull r0, r1, r2, r3; smlal r0, r1, r2, r3; umull r0, r1, r2, r3",
    "DIVIDE": "sdiv r0, r1, r2; udiv r0, r1, r2",
    "LOAD": "ldr r0, [r1]; ldr r0, [sp]; ldrh r0, [r1]; ldrb r0, [r1, r2]; ldrsb r0, [r1, r2]; ldrsb r8, [r1], #1; "
    "ldr r0, [pc, #4]; vldr s0, [r0]",
    "STORE": "str r0, [r1]; str r0, [sp]; strb r0, [r1, r2]; strh r0, [r1]; strb r8, [r1], #1; vstr s0, [r0]",
    "MULTIPLE": "push {r4, lr}; pop {r4, r5}; ldm r0!, {r1, r2}; push {r4, r8}; ldrd r0, r1, [r2]; strd r0, r1, [r2]; "
    "vpush {d8}",
    "RETURN": "pop {r4, pc}; pop {r8, pc}",
    "BRANCH": "0: b 0b; bne 0b; bne.w 0b; bl 0b; bx lr; tbb [pc, r0]",
    "FORWARD_BRANCH": "cbz r0, 0f; bne 0f; bne.w 0f",
    "LOOP_END": "0: le lr, 0b; letp lr, 0b",
    "FLOAT": "vadd.f32 s0, s1, s2; vmov r0, s0; vcvt.f32.s32 s0, s0; vmov r0, r1, d0",
    "FLOAT_DIVIDE": "vdiv.f32 s0, s1, s2; vsqrt.f32 s0, s1",
    "VECTOR": "vmlava.s8 r0, q0, q1; vadd.i32 q0, q1, q2; vqrdmulh.s32 q0, q1, q2; vmov r0, r1, q0[2], q0[0]",
    "VECTOR_MEMORY": "vldrb.u8 q0, [r0], #16; vldrb.s32 q0, [r0, #4]; vstrw.32 q0, [r0]; vstrb.32 q0, [r0], #4",
    "VECTOR_GATHER": "vldrb.u32 q0, [r0, q1]; vldrw.u32 q0, [q1, #4]; vstrb.32 q0, [r0, q1]",
}
LOOP = """
__attribute__((naked)) void count_down(int times) {
  __asm__("push {r4, lr}\\n sub sp, #16\\n 0: str r0, [sp]\\n ldr r4, [sp]\\n subs r0, #1\\n bne 0b\\n"
          "add sp, #16\\n pop {r4, pc}");
}
"""


@pytest.mark.parametrize("kind", thumb.InstructionClass.__members__)
def test_the_assemblers_encodings_have_their_class(kind):
    Path("a.s").write_text(f".syntax unified\n{CLASSES[kind]}\nnop.w\n0:\n")
    clang.run(clang.command("--target=thumb-none-eabihf", *CPUS[M55].flags, "-w", "-c", "a.s"), Path())
    code = ELFFile(io.BytesIO(Path("a.o").read_bytes())).get_section_by_name(".text").data()
    found, offset = [], 0
    while offset < len(code) - 4:
        found.append(decoded := thumb.decode(code, offset))
        offset += decoded.size
    words = 2 if kind in ("MULTIPLE", "RETURN") else 0
    assert [(x.kind.name, x.words) for x in found] == [(kind, words)] * len(CLASSES[kind].split(";"))


@pytest.mark.parametrize("core", [M4, pytest.param(M55, marks=needs_qemu)])
def test_a_loop_is_counted_exactly(core):
    Path("loop.c").write_text(LOOP)
    image = linking.link([Path("loop.c").absolute()], CPUS[core], None, ["count_down"], "loop")
    with Unicorn(image, CPUS[core], 10**7) if core == M4 else Qemu(image, 10**7) as emulator:
        emulator.paint_stack()
        assert [emulator.profile("count_down", times).instructions for times in (1, 2, 999)] == [8, 12, 4000]
        assert (image.flash_bytes, emulator.deepest_stack()) == (16, 24)
        profile = emulator.profile("count_down", 100_000, period=97)
    assert profile.instructions == 400_004
    assert cycles.estimate(profile, image.code, M4) == pytest.approx(100_000 * (1 + 2 + 1 + 3), rel=0.02)


def test_the_manual_has_each_cores_costs():
    page = (ROOT / "docs" / "standalone.md").read_text()
    assert len(fields(cycles.CycleCosts)) == 11, "the table needs another column"
    for core, costs in cycles.COSTS.items():
        (row,) = (line for line in page.splitlines() if line.startswith("| `cortex-m") and f"`{core}`" in line)
        assert [float(cell) for cell in row.strip("| ").split("|")[1:]] == list(astuple(costs))
