"""Runs a program, and records what a device is compared with: each call's inputs, outputs and inner results."""

import statistics
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from qpipe.facts.program import Instruction, Method
from qpipe.facts.signature import ProgramSignature
from qpipe.worker.ir import eager
from qpipe.worker.ir.caller import Caller
from qpipe.worker.runtime import raw
from qpipe.worker.runtime.executable import Executable

_LEAST_SPREAD = 1e-6


class Checksum(NamedTuple):
    """A checksum covers one integer result of an instruction."""

    instruction: int
    arena: int
    offset: int
    size: int
    crc: int


@dataclass(frozen=True)
class RecordedCall:
    method: Method
    inputs: list[bytes]
    checksums: list[Checksum]
    outputs: list[bytes]
    peaks: list[float]
    """Each output has its largest magnitude here, or zero if it holds integers."""


@dataclass(frozen=True)
class Recording:
    calls: list[RecordedCall]
    spread: float
    """This measures how far the results are from saturation, where a fault would not show. It only ranks recordings."""


class Recorder:
    """A recorder sees the inner results that the host can read."""

    def __init__(self, program: Executable, methods: list[Method], signature: ProgramSignature) -> None:
        self._program, self._signature = program, signature
        self._methods = {method.name: method for method in methods}
        self._checksums: list[Checksum] = []
        self._calls: list[RecordedCall] = []
        self._spreads: list[float] = []
        program.load_watched(methods, self._see)

    def record(self, iterations: Iterable[eager.Sample]) -> Recording:
        """Runs the iterations from the initial state."""
        if self._calls and any(method.state for method in self._methods.values()):
            self._program.restart()
        self._calls, self._spreads = [], []
        caller = Caller(self._signature, self._call, self._program.restart)
        for sample in iterations:
            caller(sample, eager.event_of(sample))
        return Recording(self._calls, statistics.geometric_mean(self._spreads or [1]))

    def _call(self, name: str, inputs: list[Tensor]) -> list[Tensor]:
        method, self._checksums = self._methods[name], []
        given = list(map(raw.laid_out, inputs, method.inputs))
        outputs = self._program.call(name, inputs)
        self._spreads += [_spread(x) for x in outputs if x.is_floating_point() and x.numel()]
        got = list(map(raw.laid_out, outputs, method.outputs))
        self._calls.append(RecordedCall(method, given, self._checksums, got, list(map(_peak, outputs))))
        return outputs

    def _see(self, instruction: Instruction, values: list[Tensor]) -> None:
        # A kernel's other results are scratch.
        results = instruction.writes[-1:] if instruction.delegate is None else instruction.writes
        for tensor, value in zip(results, values[-len(results) :], strict=True):
            if tensor.arena and tensor.bytes and not tensor.is_float:
                crc = zlib.crc32(raw.memory(value).tobytes())
                self._checksums.append(Checksum(instruction.index, tensor.arena, tensor.offset, tensor.bytes, crc))
                if not instruction.converts and value.dtype != torch.bool:
                    self._spreads.append(_spread(value))


def _spread(values: Tensor) -> float:
    """Scores codes highest in the middle of their range, and floats if many are near the largest."""
    if values.is_floating_point():
        return max(float(values.nan_to_num(0, 0, 0).abs().mean()) / (_peak(values) or 1), _LEAST_SPREAD)
    limits = torch.iinfo(values.dtype)
    places = (values.double() - limits.min) / (limits.max - limits.min)
    return max(float((places * (1 - places)).mean()), _LEAST_SPREAD)


def _peak(values: Tensor) -> float:
    return float(values.nan_to_num(0, 0, 0).abs().max()) if values.is_floating_point() and values.numel() else 0
