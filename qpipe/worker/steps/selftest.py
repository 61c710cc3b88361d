"""Records what the host gets for a sample, and how far a healthy device may be from that.

The file of calls has, for each: its method's number in a byte; for each input, a length and so many bytes, which repeat
to fill it; a count of checksums, each as an instruction, a place in the arenas, a size and a CRC-32; and the outputs.
Numbers have 32 bits, and are little-endian.
"""

import functools
import math
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from qpipe.errors import StageError
from qpipe.facts import Port, places
from qpipe.facts.model import LowerFacts
from qpipe.facts.numerics import SelfTestFacts, Tolerance
from qpipe.facts.program import Method, ProgramFacts, element_bytes
from qpipe.facts.signature import ProgramSignature
from qpipe.jobs import CALLS, SelfTest
from qpipe.worker.analysis import rounding
from qpipe.worker.frontend.data import script
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.ir import eager
from qpipe.worker.pte.support import CannotRun, Failed
from qpipe.worker.quantize import interface
from qpipe.worker.runtime import exactness, execution, raw
from qpipe.worker.runtime.executable import Executable
from qpipe.worker.runtime.program import Program
from qpipe.worker.runtime.recording import RecordedCall, Recorder, Recording

LAST_BITS = 2**-20
"""Outputs may differ by this share of their peak, since a DQ may multiply in single or in double precision."""
_CANDIDATES = 24
_PERIODS = 251, 1021
"""An excerpt of so many elements stands in for a large input. They are prime, so that rows and channels differ."""


def run(job: SelfTest, out: Path) -> SelfTestFacts:
    facts, ports = job.program.facts(ProgramFacts), job.lower.facts(LowerFacts)
    samples, is_exact = Series(job.samples.folder / "inputs"), all(map(exactness.is_exact, facts.methods))
    has_state = ports.feeds or any(method.state for method in facts.methods)
    candidates = [_with_state(samples)] if has_state else _single(samples, is_exact)
    choices = [] if is_exact else [index for index, port in enumerate(ports.outputs) if _is_choice(port)]
    flips = {index: _flips(job.measure.folder, index) for index in choices}
    if flips:
        candidates = [min(candidates, key=lambda iterations: sum(_most(x, iterations) for x in flips.values()))]

    program = execution.program_of(job)
    if isinstance(program, Program) and program.handlers() and not job.shim:
        return SelfTestFacts(cannot_run="running the program needs a C++ compiler")
    try:
        calls = execution.isolated(program, lambda: _best_calls(program, facts.methods, ports, samples, candidates))
    except CannotRun as reason:
        return SelfTestFacts(cannot_run=str(reason))
    except Failed as failure:
        raise StageError(f"the program does not run, so it cannot have a self-test: {failure}") from None
    (out / CALLS).write_bytes(b"".join(_stored(calls, facts)))

    def tolerance(index: int, port: Port) -> Tolerance:
        if is_exact:
            own = places(ports.outputs, port.method).index(index)
            peak = max(call.peaks[own] for call in calls if call.method.name == port.method)
            return Tolerance(below=max(peak * LAST_BITS, 1e-30))  # the two zeros are equal
        if index in flips:
            return Tolerance(below=0, outliers=rounding.MARGIN * _most(flips[index], candidates[0]))
        furthest = rounding.furthest(job.measure.folder, index)
        return Tolerance(below=furthest / port.scale + 0.5 if port.scale else furthest)

    return SelfTestFacts(calls=len(calls), tolerances=[tolerance(*pair) for pair in enumerate(ports.outputs)])


def _single(samples: Series, is_exact: bool) -> list[list[int]]:
    """Picks from all over the data, since a file may be sorted. Float kernels are slow here, so they get a few."""
    count = min(len(samples), _CANDIDATES if is_exact else _CANDIDATES // 3)
    return [[index * len(samples) // count if is_exact else index] for index in range(count)]


def _with_state(samples: Series) -> list[int]:
    """A second iteration shows that state is carried over, and one after each command shows what that does."""
    return [*range(min(len(samples), 2)), *(index for index in range(len(samples)) if samples.event(index) > 0)]


def _best_calls(
    program: Executable, methods: list[Method], ports: ProgramSignature, samples: Series, candidates: list[list[int]]
) -> list[RecordedCall]:
    """Gives the calls of the candidate whose results are furthest from saturation.

    Repeated excerpts take the place of large inputs if they do half as well. That is for exact programs alone, since
    what rounding explains has been measured on real samples.
    """
    recorder = Recorder(program, methods, ports)

    def recordings(period: int | None) -> Iterator[Recording]:
        given = functools.partial(_as_given, samples, ports=ports, methods=methods, period=period)
        return (recorder.record(map(given, iterations)) for iterations in candidates)

    real, is_exact = max(recordings(None), key=lambda x: x.spread), all(map(exactness.is_exact, methods))
    periods = [period for period in _PERIODS if is_exact and any(_is_large(port, period) for port in ports.inputs)]
    return next((x for period in periods for x in recordings(period) if 2 * x.spread >= real.spread), real).calls


def _as_given(
    samples: Series, index: int, ports: ProgramSignature, methods: Iterable[Method], period: int | None
) -> eager.Sample:
    """The test runs unbroken and at the greatest sizes, so only a command's event is kept."""

    def prepared(x: Tensor, port: Port) -> Tensor:
        x = script.resized(x, port, lambda axis: axis.max)
        return _repeated_excerpt(x, period) if period and _is_large(port, period) else x

    encoded = map(prepared, interface.encode(samples[index], ports.inputs), ports.inputs)
    given = (x for method in methods for x in _off_ties([next(encoded) for _ in method.inputs], method))
    return eager.with_event(given, max(samples.event(index), 0))


def _is_large(port: Port, period: int) -> bool:
    return not _is_choice(port) and math.prod(port.shape) > 4 * period


def _repeated_excerpt(x: Tensor, period: int) -> Tensor:
    """Fills a tensor with copies of its excerpt that varies most."""
    excerpts = x.flatten().unfold(0, period, period)
    return excerpts[excerpts.double().var(1).argmax()][torch.arange(x.numel()) % period].view(x.shape)


def _off_ties(sample: list[Tensor], method: Method) -> list[Tensor]:
    """Moves each value to the middle of its code, since instruction sets round a tie differently."""
    scales = exactness.input_scales(method)
    return [
        (x / scales[tensor.id]).round() * scales[tensor.id] if tensor.id in scales else x
        for x, tensor in zip(sample, method.inputs, strict=True)
    ]


def _stored(calls: list[RecordedCall], program: ProgramFacts) -> Iterator[bytes]:
    """A checksum is kept until an instruction may have rounded otherwise, in this call or in one that left state."""
    numbers, is_state_exact = {method.name: number for number, method in enumerate(program.methods)}, True
    for call in calls:
        yield bytes([numbers[call.method.name]])
        for data, tensor in zip(call.inputs, call.method.inputs, strict=True):
            unit = raw.repeating_unit(data, (element_bytes(tensor.dtype) * count for count in (1, *_PERIODS)))
            yield struct.pack("<I", len(unit)) + unit
        exact = exactness.exact_instructions(call.method) if is_state_exact or not call.method.state else 0
        checksums = [x for x in call.checksums if x.instruction < exact]
        yield struct.pack("<I", len(checksums))
        for x in checksums:
            yield struct.pack("<4I", x.instruction, sum(program.arenas[: x.arena - 1]) + x.offset, x.size, x.crc)
        yield from call.outputs
        is_state_exact &= exactness.is_exact(call.method) or not call.method.state


def _is_choice(port: Port) -> bool:
    return port.scale is None and "float" not in port.dtype


def _flips(measured: Path, output: int) -> list[int]:
    """Counts for each sample how many indices or bits of a mask rounding alone changes."""
    expected, nudged = rounding.nudged_outputs(measured, output)
    return list(map(int, (nudged != expected).any(0).unsqueeze(-1).flatten(1).sum(1)))


def _most(flips: list[int], iterations: list[int]) -> int:
    return max(flips[index] for index in iterations if index < len(flips))
