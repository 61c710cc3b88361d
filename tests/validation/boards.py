"""Stands a process in for a board, behind a pseudo-terminal and a cable that can be faulty."""

import os
import select
import subprocess
import threading
import tty
from contextlib import contextmanager
from pathlib import Path

from qpipe.host import qemu
from tests.firmware.toolchain import output
from tests.standalone.support import WARNINGS
from tests.support import ROOT

RECIPE = ROOT / "recipes" / "standalone"
INSTRUCTIONS_PER_TICK = 40
"""With `-icount shift=0` an instruction takes 1 ns, and the machine's clock has 25 MHz."""
_STDIO = """
#include <stdio.h>
#include <stdlib.h>
#include "qpipe_validation.h"
uint8_t qpipe_read_byte(void) { fflush(stdout); int byte = getchar(); if (byte < 0) exit(0); return (uint8_t)byte; }
void qpipe_write_byte(uint8_t byte) { putchar(byte); }
"""


def sources(folder):
    folder = Path(folder)
    files = *folder.glob("*.c"), *folder.glob("validation/*.c")
    return "-std=c99", *WARNINGS, f"-I{folder}", f"-I{folder}/validation", *files, "-lm"


def for_qemu(folder, *flags):
    """Links a build's validation firmware, and gives the command that runs it."""
    board = "-mcpu=cortex-m4", "-O2", "--specs=rdimon.specs", "-Wl,--section-start=.vectors=0"
    output(
        "arm-none-eabi-gcc", *board, *flags, RECIPE / "board.c", RECIPE / "uart.c", *sources(folder), "-o", "board.elf"
    )
    machine = "-machine", "mps2-an386", "-display", "none", "-monitor", "none", "-semihosting", "-icount", "shift=0"
    return [qemu.PROGRAM, *machine, "-serial", "stdio", "-kernel", "board.elf"]


def for_the_host(folder, *flags):
    Path("stdio.c").write_text(_STDIO)
    output("cc", "stdio.c", *flags, *sources(folder), "-o", "board")
    return ["./board"]


def intact(_, byte):
    return bytes([byte])


def at(position, replacement, then=intact):
    """Replaces the first byte from there on that is within a frame, since losing one between frames does no harm."""
    has_struck = False

    def fault(count, byte):
        nonlocal has_struck
        if has_struck:
            return then(count, byte)
        has_struck = count >= position and byte != 0xC0
        return replacement(byte) if has_struck else bytes([byte])

    return fault


def cut_at(position):
    return lambda count, byte: bytes([byte]) if count < position else b""


@contextmanager
def plugged(command, *, to_board=intact, from_board=intact, unplug_at=None):
    """Yields the port. A fault gets each byte with its number, and gives what arrives."""
    master, slave = os.openpty()
    tty.setraw(slave)
    board = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    ways = {master: (board.stdin.fileno(), to_board), board.stdout.fileno(): (master, from_board)}
    counts, done = dict.fromkeys(ways, 0), threading.Event()

    def carry():
        while not done.is_set() and (unplug_at is None or counts[master] < unplug_at):
            for source in select.select(list(ways), [], [], 0.05)[0]:
                data, (sink, fault) = os.read(source, 4096), ways[source]
                os.write(sink, b"".join(fault(*pair) for pair in enumerate(data, counts[source])))
                counts[source] += len(data)
        os.close(master)

    port, cable = os.ttyname(slave), threading.Thread(target=carry)
    cable.start()
    try:
        yield port
    finally:
        done.set()
        cable.join()
        board.kill()
        board.communicate()
        os.close(slave)
