"""Runs firmware on QEMU's Cortex-M55, the one emulator with MVE. monitor.c is the other end."""

import os
import select
import struct
import subprocess
import tempfile
from collections import Counter
from contextlib import ExitStack, suppress

from qpipe.errors import KILLS, Killed
from qpipe.host.qemu import PROGRAM
from qpipe.worker.backends.standalone.device.emulator import STACK, CallProfile, Emulator
from qpipe.worker.backends.standalone.device.linking import Image, Segment
from qpipe.worker.pte.support import Failed

_READ, _WRITE, _PROTECT, _CALL, _RESUME = range(5)
_MONITOR, _MONITOR_DATA = Segment(0x1000, 0x1000), Segment(0x2000_0000, 0x4_1000)
_SHIFT = 7
_TICKS = (1 << _SHIFT) * 32e6 / 1e9
"""Under `-icount`, an instruction takes 2 ** _SHIFT ns, which is so many ticks of the board's 32 MHz."""
_PER_SAMPLE = 7
_SLOWEST = 5e6
"""A call is given up if QEMU does not manage so many instructions in a second."""
_ADDRESS_IS_VALID, _IS_A_REQUEST = 1 << 7, 1


class Qemu(Emulator):
    name = "QEMU"

    def __init__(self, image: Image, limit: int) -> None:
        super().__init__(image, limit)
        with ExitStack() as stack:
            (elf := stack.enter_context(tempfile.NamedTemporaryFile())).write(image.elf)
            elf.flush()
            command = [
                *(PROGRAM, "-machine", "mps3-an547", "-nodefaults", "-display", "none", "-nic", "none"),
                *("-icount", f"shift={_SHIFT},sleep=off", "-semihosting-config", "enable=on,target=native"),
                *("-kernel", elf.name),
            ]
            self._errors = stack.enter_context(tempfile.TemporaryFile())
            pipe = subprocess.PIPE
            self._process = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._errors))
            stack.callback(self._process.kill)
            self._protect()
            self._overhead = 0
            self._overhead = self.profile("monitor_return").instructions - 1
            self._resources = stack.pop_all()

    def __exit__(self, *_: object) -> None:
        with suppress(BrokenPipeError):
            self._resources.close()

    def _protect(self) -> None:
        """The unit guards multiples of 32 bytes, as the arena is."""
        image = self.image
        fixed, variable = (image.code, image.constants, _MONITOR), (image.data, image.arena, STACK, _MONITOR_DATA)
        for number, region in enumerate(x for x in (*fixed, *variable) if x.size):
            access = 0b100 if region in fixed else 0b001  # read-only, or else not executable
            self._send(_PROTECT, number, region.address | access, (region.address + region.size - 1) & ~31 | 1)

    def _send(self, *words: int, data: bytes = b"") -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # the next answer is missing, and that says why
            self._process.stdin.write(struct.pack("<6I", *words, *[0] * (6 - len(words))) + data)
            self._process.stdin.flush()

    def _receive(self, size: int) -> bytes:
        assert self._process.stdout
        data = bytearray()
        while len(data) < size:
            if not select.select([self._process.stdout], [], [], 60 + self.limit / _SLOWEST)[0]:
                raise Failed("it does not end")
            if not (part := os.read(self._process.stdout.fileno(), size - len(data))):
                if -self._process.wait() in KILLS:
                    raise Killed("QEMU")
                self._errors.seek(0)
                lines = (x for x in self._errors.read().decode(errors="replace").splitlines() if "warning" not in x)
                raise Failed(f"QEMU stops: {next(lines, 'it gives no reason')}")
            data += part
        return bytes(data)

    def read(self, address: int, size: int) -> bytes:
        self._send(_READ, address, size)
        return self._receive(size)

    def write(self, address: int, data: bytes) -> None:
        self._send(_WRITE, address, len(data), data=data)

    def profile(self, function: str, *arguments: int, period: int = 0) -> CallProfile:
        first, second = (*arguments, 0, 0)[:2]
        reload = min(round(period * _TICKS), 0xFFFFFF)
        self._send(_CALL, first, second, self.image.symbols[function], STACK.address + STACK.size, reload)
        while (answer := struct.unpack("<IIQI", self._receive(20)))[0] == _IS_A_REQUEST:
            self._serve(answer[1])
            self._send(_RESUME)
        fault, result, ticks, count = answer
        if fault & _ADDRESS_IS_VALID:
            raise self.stray("accesses", result)
        if fault:
            raise Failed(f"it faults, with {fault & ~(1 << 31):#x} in CFSR")
        addresses = struct.unpack(f"<{count}I", self._receive(4 * count))
        self._raise_refusal()
        instructions = round(ticks / _TICKS) - self._overhead - _PER_SAMPLE * count
        return CallProfile(result, instructions, Counter(x for x in addresses if x >= self.image.code.address))
