"""Programs share a firmware and an arena, and take their weights from a file."""

from pathlib import Path

import pytest
import torch

import qpipe
from qpipe.host import qemu
from tests.firmware.toolchain import output
from tests.standalone.support import WARNINGS, needs_qemu, standalone
from tests.support import ROOT, zoo

pytestmark = [needs_qemu, pytest.mark.slow]
BOARD = ROOT / "recipes" / "standalone" / "board.c"
SEPARATE = {"firmware": {"weights": "separate"}}
SHARING = """
#include <stdio.h>
#include <string.h>
#include "first_api.h"
#include "second_api.h"

static _Alignas(16) uint8_t arena[FIRST_ARENA_0_SIZE > SECOND_ARENA_0_SIZE ? FIRST_ARENA_0_SIZE : SECOND_ARENA_0_SIZE];

/* The second program has state, so its results depend on all its earlier calls. */
static int take_turns(float results[4][2]) {
  for (int turn = 0; turn < 4; ++turn) {
    for (unsigned at = 0; at < FIRST_INPUT_0_ELEMENTS; ++at) first_input_0()[at] = (float)((at + turn) % 5) - 2;
    if (first_run()) return 1;
    results[turn][0] = first_output_0()[0];
    for (unsigned at = 0; at < SECOND_INPUT_0_ELEMENTS; ++at) second_input_0()[at] = (float)((at + turn) % 3) - 1;
    if (second_run()) return 1;
    results[turn][1] = second_output_0()[0];
  }
  return 0;
}

int main(void) {
  float apart[4][2], together[4][2];
  const first_memory_t first = {arena, sizeof(arena)};
  const second_memory_t second = {arena, sizeof(arena)};
  if (first_init() || second_init() || take_turns(apart)) return 1;
  if (first_init_with(&first) || second_init_with(&second) || take_turns(together)) return 1;
  printf("%d %d ", memcmp(apart, together, sizeof(apart)), apart[0][1] != apart[3][1]);
  printf("%d %d", first_self_test(), second_self_test());
}
"""
ELSEWHERE = """
#include <stdio.h>
#include "model_api.h"

int main(void) {
  for (uintptr_t file = 0x21000000; file < 0x21050000; file += 0x10000) {
    const int status = model_init((const void*)file);
    printf("%d/%d ", status, status ? model_run() : model_self_test());
  }
  printf("%d %d", model_init(NULL), model_init((const void*)0x21000004));
}
"""


def on_qemu(main, folders, *options):
    Path("main.c").write_text(main)
    sources = [word for folder in folders for word in (f"-I{folder}", *Path(folder).glob("*.c"))]
    flags = "-mcpu=cortex-m4", "-O2", "--specs=rdimon.specs", "-Wl,--section-start=.vectors=0"
    output("arm-none-eabi-gcc", *flags, BOARD, "main.c", *sources, "-lm", "-o", "main.elf")
    machine = "-machine", "mps2-an386", "-display", "none", "-semihosting"
    return output(qemu.PROGRAM, *machine, "-kernel", "main.elf", *options)


def test_two_programs_run_in_one_arena_and_keep_their_state(build):
    folders = [
        build(x, standalone(), name=name).folder
        for name, x in (("first", "cases:plain_cnn"), ("second", "stateful:window"))
    ]
    assert on_qemu(SHARING, folders) == "0 1 0 0"


def test_weights_run_from_another_address_and_wrong_ones_are_refused(spec):
    def weights(out, *arguments, **keys):
        report = qpipe.build(spec(*arguments, target=standalone(), **SEPARATE, **keys), out=out)
        assert report.passed
        return Path(out, "model_weights.bin").read_bytes()

    own, other = weights("own"), weights("other", "cases:small_softmax")
    assert not Path("own/model_weights.c").exists()
    output("cc", "-std=c99", *WARNINGS, "-c", *Path("own").glob("*.c"))
    files = own, own[:-9] + bytes([own[-9] ^ 4]) + own[-8:], own[: len(own) // 2], other, b"\xff" * len(own)
    loaders = []
    for number, data in enumerate(files):
        Path(f"{number}.bin").write_bytes(data)
        loaders += "-device", f"loader,file={number}.bin,addr={0x21000000 + 0x10000 * number:#x},force-raw=on"
    assert on_qemu(ELSEWHERE, ["own"], *loaders) == "0/0 -5/-1 -5/-1 -9/-1 -5/-1 -5 -5"


def test_a_retrained_model_changes_only_the_file_of_weights(spec):
    base = spec(target=standalone(), **SEPARATE)
    state, noise = zoo("cases").plain_cnn()[0].state_dict(), torch.manual_seed(0)
    torch.save({key: x + 0.02 * torch.randn(x.shape, generator=noise) for key, x in state.items()}, "tuned.pt")
    assert (
        qpipe.build(base, out="old").passed and qpipe.build(base, set={"model.weights": "tuned.pt"}, out="new").passed
    )
    old, new = (Path(x, "model_weights.bin").read_bytes() for x in ("old", "new"))
    assert (old[8:16], old[16:] != new[16:]) == (new[8:16], True)
    assert Path("old/model.c").read_text() == Path("new/model.c").read_text()
