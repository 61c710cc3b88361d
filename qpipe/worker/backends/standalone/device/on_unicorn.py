"""Runs firmware on Unicorn, which has every Cortex-M but those with MVE."""

import ctypes
import functools
import tempfile
from ctypes import c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path

import numpy as np
import unicorn
from unicorn import arm_const
from unicorn.unicorn_py3.unicorn import uclib  # private, and the only way to add a hook that is written in C

from qpipe.worker.backends.standalone.device import thumb
from qpipe.worker.backends.standalone.device.cpus import Cpu
from qpipe.worker.backends.standalone.device.emulator import STACK, CallProfile, Emulator
from qpipe.worker.backends.standalone.device.linking import Image, Segment
from qpipe.worker.pte.support import Failed, StandInDriver
from qpipe.worker.runtime.machine import compile_for_host

_RETURN = Segment(0x1000, 0x1000)
_SYSTEM_CONTROL = Segment(0xE000_E000, 0x1000)
_SUPERVISOR_CALL = 2
_PAGE = 1024
_STRAY_READ, _STRAY_WRITE, _ENDLESS = 1, 2, 3
_WRITES = unicorn.UC_MEM_WRITE_UNMAPPED, unicorn.UC_MEM_WRITE_PROT


class _Watch(ctypes.Structure):
    _fields_ = (
        *(("stop", c_void_p), ("changes", c_void_p), ("bytes_left", c_int64)),
        *((name, c_uint32) for name in ("code", "code_size", "fault", "address")),
    )


class _Tail(ctypes.Structure):
    _fields_ = (
        *(("watch", ctypes.POINTER(_Watch)), ("bytes", ctypes.POINTER(ctypes.c_char))),
        *((name, c_uint32) for name in ("address", "size", "is_writable")),
    )


@functools.cache
def _hooks() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        compile_for_host([Path(__file__).with_name("hooks.c")], library := Path(folder, "hooks.so"))
        return ctypes.CDLL(str(library))


class Unicorn(Emulator):
    name = "Unicorn"

    def __init__(self, image: Image, cpu: Cpu, limit: int) -> None:
        super().__init__(image, limit)
        self._engine = engine = unicorn.Uc(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB)
        engine.ctl_set_cpu_model(getattr(arm_const, f"UC_CPU_ARM_CORTEX_{cpu.unicorn}"))
        code, stop = image.code, ctypes.cast(uclib.uc_emu_stop, c_void_p)
        self._changes = np.zeros(code.size // 2 + 1, np.int64)
        self._watch = watch = _Watch(stop, self._changes.ctypes.data, 0, code.address, code.size)
        self._tails: list[_Tail] = []
        for region in (_RETURN, code):
            engine.mem_map(
                region.address, region.size + -region.size % _PAGE, unicorn.UC_PROT_READ | unicorn.UC_PROT_EXEC
            )
            self.write(region.address, region.data)
        for region in (image.constants, image.data, image.arena, STACK):
            self._map(region, is_writable=region is not image.constants)

        def on_invalid(_: object, kind: int, address: int, *__: object) -> None:
            if not watch.fault:
                watch.fault, watch.address = _STRAY_WRITE if kind in _WRITES else _STRAY_READ, address

        engine.hook_add(unicorn.UC_HOOK_MEM_INVALID, on_invalid)
        hook = c_int(unicorn.UC_HOOK_BLOCK), _hooks().on_block, ctypes.byref(watch)
        self._call_c("uc_hook_add", ctypes.byref(c_size_t()), *hook, c_uint64(1), c_uint64(0))

    def attach(self, driver: StandInDriver | None) -> None:
        super().attach(driver)
        if driver:
            self._engine.mem_map(_SYSTEM_CONTROL.address, _SYSTEM_CONTROL.size)  # whose zeros say that no cache is on
            self._engine.hook_add(unicorn.UC_HOOK_INTR, self._on_exception)

    def _on_exception(self, engine: unicorn.Uc, number: int, _: object) -> None:
        if number == _SUPERVISOR_CALL:
            self._serve(int(engine.reg_read(arm_const.UC_ARM_REG_R0)))
        else:
            self._refusal = Failed(f"it faults at {engine.reg_read(arm_const.UC_ARM_REG_PC):#010x}")
            engine.emu_stop()

    def _map(self, region: Segment, *, is_writable: bool) -> None:
        if whole := region.size - region.size % _PAGE:
            self._engine.mem_map(region.address, whole, unicorn.UC_PROT_READ | unicorn.UC_PROT_WRITE * is_writable)
            self.write(region.address, region.data[:whole])
        if whole < region.size:
            memory = ctypes.create_string_buffer(region.data[whole:], _PAGE)
            tail = _Tail(ctypes.pointer(self._watch), memory, region.address + whole, region.size - whole, is_writable)
            self._tails.append(tail)
            callbacks = _hooks().on_read, ctypes.byref(tail), _hooks().on_write, ctypes.byref(tail)
            self._call_c("uc_mmio_map", c_uint64(tail.address), c_uint64(_PAGE), *callbacks)

    def _call_c(self, function: str, *arguments: object) -> None:
        if status := uclib[function](self._engine._uch, *arguments):
            raise unicorn.UcError(status)

    def __exit__(self, *_: object) -> None:
        del self._engine

    def read(self, address: int, size: int) -> bytes:
        return bytes(self._engine.mem_read(address, size))

    def write(self, address: int, data: bytes) -> None:
        self._engine.mem_write(address, data)

    def call(self, function: str, *arguments: int) -> int:
        engine, watch = self._engine, self._watch
        registers = zip((arm_const.UC_ARM_REG_R0, arm_const.UC_ARM_REG_R1), arguments, strict=False)
        frame = (arm_const.UC_ARM_REG_SP, STACK.address + STACK.size), (arm_const.UC_ARM_REG_LR, _RETURN.address | 1)
        for register, value in (*registers, *frame):
            engine.reg_write(register, value)
        watch.bytes_left, watch.fault, problem = 4 * self.limit, 0, None
        try:
            engine.emu_start(self.image.symbols[function] | 1, _RETURN.address)
        except unicorn.UcError as error:
            problem = f"it faults at {engine.reg_read(arm_const.UC_ARM_REG_PC):#010x}: {error}"
        self._raise_refusal()
        if watch.fault in (_STRAY_READ, _STRAY_WRITE):
            raise self.stray("reads" if watch.fault == _STRAY_READ else "writes", watch.address)
        if watch.fault == _ENDLESS or problem:
            raise Failed(problem or "it does not end")
        return int(engine.reg_read(arm_const.UC_ARM_REG_R0))

    def profile(self, function: str, *arguments: int, period: int = 0) -> CallProfile:
        self._changes[:] = 0
        result, code = self.call(function, *arguments), self.image.code
        counts, frequencies, end = np.cumsum(self._changes), {}, 0
        for offset in (2 * np.flatnonzero(counts)).tolist():
            if offset >= end:  # and so not the second half of an instruction
                frequencies[code.address + offset] = int(counts[offset // 2])
                end = offset + thumb.decode(code.data, offset).size
        return CallProfile(result, sum(frequencies.values()), frequencies)
