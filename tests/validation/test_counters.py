"""QEMU has no DWT, so the firmware's choice and use of a counter run on Unicorn, against a model of the registers."""

import struct
from pathlib import Path

import pytest
import unicorn
from unicorn import arm_const

from qpipe.worker.runtime.serial_link import _unframed, framed
from tests.firmware.toolchain import output
from tests.standalone.support import standalone
from tests.validation.boards import sources

DEMCR, DWT_CTRL, DWT_CYCCNT, DWT_LAR = 0xE000EDFC, 0xE0001000, 0xE0001004, 0xE0001FB0
SYST_CSR, SYST_RVR, SYST_CVR, UART = 0xE000E010, 0xE000E014, 0xE000E018, 0xE0080000
OWN_TICK = {SYST_CSR: 7, SYST_RVR: 47_999}
PORT = f"""
#include "qpipe_validation.h"
uint8_t qpipe_read_byte(void) {{ return *(volatile uint8_t*){UART}u; }}
void qpipe_write_byte(uint8_t byte) {{ *(volatile uint8_t*){UART}u = byte; }}
"""


class Core:
    """So many cycles pass between any two looks at a counter. The DWT starts locked, and just before it wraps."""

    def __init__(self, counters, cycles):
        self.counters, self.cycles, self.count = counters, cycles, 2**32 - 3 * cycles - 1
        self.registers, self.sent = dict(OWN_TICK), bytearray()
        self.requests = iter(b"".join(framed(letter + bytes(4)) for letter in (b"H", b"I", b"R")))

    def read(self, machine, offset, *_):
        address, known = 0xE0000000 + offset, self.registers.get
        if address == UART:
            byte = next(self.requests, None)
            return machine.emu_stop() or 0 if byte is None else byte
        if address == DWT_CYCCNT and "dwt" in self.counters and known(DEMCR, 0) >> 24 & known(DWT_CTRL, 0) & 1:
            self.count += self.cycles
            return self.count % 2**32
        if address in (SYST_CVR, SYST_CSR) and "systick" in self.counters and known(SYST_CSR) == 5:
            cycles = self.cycles if self.sent else 9000  # until the first reply, the firmware only tries the counter
            wraps, left = divmod(-cycles, known(SYST_RVR) + 1)
            return left if address == SYST_CVR else 5 | (wraps < -1) << 16
        return known(address, 0)

    def write(self, _, offset, size, value, *__):
        if (address := 0xE0000000 + offset) == UART:
            self.sent.append(value)
        elif address != DWT_CTRL or self.registers.get(DWT_LAR) == 0xC5ACCE55:
            self.registers[address] = value

    def replies(self, image):
        machine = unicorn.Uc(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB | unicorn.UC_MODE_MCLASS)
        machine.mem_map(0, 1 << 20)
        machine.mem_write(0x8000, image)
        machine.mmio_map(0xE0000000, 1 << 20, self.read, None, self.write, None)
        machine.reg_write(arm_const.UC_ARM_REG_SP, 1 << 20)
        machine.emu_start(0x8001, 0, count=10_000_000)
        return [_unframed(frame) for frame in bytes(self.sent).split(b"\xc0") if frame]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "counters", "cycles", "expected"),
    [
        (["-mcpu=cortex-m7"], {"dwt", "systick"}, 50_000_000, (1, 50_000_000)),
        (["-mcpu=cortex-m33"], {"systick"}, 70_000, (2, 70_000)),
        (["-mcpu=cortex-m0plus"], {"dwt", "systick"}, 50_000_000, (2, 0)),
        (["-mcpu=cortex-m4"], set(), 70_000, (0, 0)),
        (["-mcpu=cortex-m4", "-DQPIPE_NO_COUNTER"], {"dwt", "systick"}, 70_000, (0, 0)),
    ],
)
def test_the_first_counter_that_runs_measures_a_call(build, flags, counters, cycles, expected):
    report = build(target=standalone(clock="25MHz"), quantizer={"io": "int8"}, outputs=["validation"])
    Path("port.c").write_text(PORT)
    Path("flat.ld").write_text("SECTIONS { . = 0x8000; .text : { *(.text.startup*) *(.text*) } }")
    linker = "-O2", "-nostartfiles", "-Tflat.ld", "-Wl,--entry=main"
    output("arm-none-eabi-gcc", *flags, *linker, "port.c", *sources(report.folder), "-o", "flat.elf")
    output("arm-none-eabi-objcopy", "-Obinary", "flat.elf", "flat.bin")
    identity, _, results = (core := Core(counters, cycles)).replies(Path("flat.bin").read_bytes())
    assert (identity[2], *struct.unpack_from("<I", results, 1)) == expected
    assert {address: core.registers[address] for address in OWN_TICK} == OWN_TICK
