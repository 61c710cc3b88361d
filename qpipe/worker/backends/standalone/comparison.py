"""Compares each call of a compiled program with the TOSA reference model, on some machine."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from qpipe.facts import Origin
from qpipe.facts.firmware import CallFault, EmulationFacts
from qpipe.facts.program import Instruction, Method, ProgramFacts, Tensor
from qpipe.worker.backends.standalone.operators import CUSTOM, bounds
from qpipe.worker.backends.tosa import reference_model
from qpipe.worker.backends.tosa.graph import Array, Block, Graph, numpy_type
from qpipe.worker.pte.support import Failed, Runner
from qpipe.worker.runtime.c_program import CInterface

_OF_THE_RESULT, _OF_THE_OPERANDS = 1e-3, 1e-5
"""Float arithmetic may be off by these shares of the largest result and of the largest operand, which may cancel."""
_OUTLIERS = 0.01
"""So many results of a kernel that compares floats may be further off, since a tie can go either way."""


class Case(NamedTuple):
    method: str
    inputs: Sequence[bytes]
    is_real: bool = True


def extremes(real: Case, tensors: Sequence[Tensor]) -> Iterator[Case]:
    """Yields a random input over the whole range, one of both ends at random, and each end alone."""
    random = np.random.default_rng(0)

    def draw(kind: int, tensor: Tensor, data: bytes) -> bytes:
        values = np.frombuffer(data, tensor.dtype)
        if tensor.dtype in ("int32", "int64"):  # most often indices, so they keep their range
            low, high = float(values.min()), float(values.max())
        elif tensor.is_float:
            high = 4 * float(np.abs(values[np.isfinite(values)]).max(initial=0.25))
            low = -high
        else:
            low, high = (0, 1) if tensor.dtype == "bool" else (np.iinfo(tensor.dtype).min, np.iinfo(tensor.dtype).max)
        uniform = random.random(values.size)
        drawn = low + (high - low) * (uniform, uniform.round(), 0 * uniform, 0 * uniform + 1)[kind]
        return (drawn if tensor.is_float else drawn.round()).astype(tensor.dtype).tobytes()

    for kind in range(4 if tensors else 0):
        yield Case(real.method, [draw(kind, *pair) for pair in zip(tensors, real.inputs, strict=True)], False)


class _Wrong(Exception):
    def __init__(self, problem: str, call: Instruction | None = None) -> None:
        self.problem = problem
        self.origin: Origin | None = next(iter(call.kernel.origins), None) if call and call.kernel else None


class _Reference:
    """Gives each tensor that a method stores. Readers of an inexact one get the machine's own values."""

    def __init__(self, block: Block, method: Method) -> None:
        self.block, self.inexact, is_exact = block, set[str](), True
        kernels = [call.kernel for call in method.instructions if call.kernel]
        for kernel in kernels:
            is_exact &= kernel.is_exact
            if kernel.tensor:
                self.inexact |= set() if is_exact else {kernel.tensor}
                is_exact = True
        self.custom = {x.output: x for x in block.operators if x.op == CUSTOM}
        """The reference model cannot run these, so their readers get the machine's values too."""
        self._given = given = {name: f"{name}_given" for name in sorted({*self.inexact, *self.custom})}
        operators = (dataclasses.replace(x, inputs=tuple(given.get(y, y) for y in x.inputs)) for x in block.operators)
        tensors = {**block.tensors, **{y: dataclasses.replace(block.tensors[x], name=y) for x, y in given.items()}}
        wanted = dict.fromkeys([*(kernel.tensor for kernel in kernels if kernel.tensor), *block.outputs])
        wanted |= {x: None for call in self.custom.values() for x in call.inputs if not block.is_constant(x)}
        cut = Block("main", (*block.inputs, *given.values()), (), tuple(operators), tensors)
        self._cut = cut.giving([name for name in wanted if name not in (*block.inputs, *self.custom)])
        self._run = functools.cache(functools.partial(_run, Graph((self._cut,)).serialized()))

    def __call__(self, inputs: Sequence[bytes], stored: Mapping[str, bytes]) -> dict[str, bytes]:
        known = dict(zip(self.block.inputs, inputs, strict=True))
        operands = known | {given: stored[name] for name, given in self._given.items()}
        results = self._run(*(operands[name] for name in self._cut.inputs)) if self._cut.outputs else []
        return known | {name: stored[name] for name in self.custom} | dict(zip(self._cut.outputs, results, strict=True))

    def of_custom(self, name: str, values: Mapping[str, bytes]) -> str | None:
        """Says how the result of a custom operator differs from PyTorch's for the same operands, if it does."""

        def tensor(name: str) -> torch.Tensor:
            described = self.block.tensors[name]
            flat = described.values() if described.values else np.frombuffer(values[name], numpy_type(described.dtype))
            return torch.from_numpy(flat.copy()).view(described.shape)

        (low, high), got = bounds(self.custom[name], list(map(tensor, self.custom[name].inputs))), tensor(name)
        count = int((~((low <= got) & (got <= high)) & low.isfinite() & high.isfinite()).sum())
        return f"{count:,} of {got.numel():,} values differ from PyTorch's" if count else None


def _run(graph: bytes, *inputs: bytes) -> list[bytes]:
    return [x.tobytes() for x in reference_model.run(graph, [np.frombuffer(data, np.uint8) for data in inputs])]


class Comparison:
    """`blocks` has the graph of each method, whose last inputs are the NPU's results. `runners` compute those."""

    def __init__(self, facts: ProgramFacts, blocks: Mapping[str, Block], runners: Sequence[Runner] = ()) -> None:
        self._facts, self._runners, self._noise = facts, runners, np.random.default_rng(0)
        self._references = {method.name: _Reference(blocks[method.name], method) for method in facts.methods}

    def on(self, program: CInterface, cases: Iterable[Case]) -> EmulationFacts:
        """Runs the cases in one unbroken sequence, so that state takes many values."""
        count, method = 0, self._facts.main.name
        try:
            program.init()
            for case in cases:
                method = case.method
                count += self._compare(program, case)
        except (_Wrong, Failed) as error:
            wrong = error if isinstance(error, _Wrong) else _Wrong(str(error))
            fault = CallFault(machine=program.machine.name, problem=wrong.problem, method=method, origin=wrong.origin)
            return EmulationFacts(cases=count, fault=fault)
        return EmulationFacts(cases=count)

    def _compare(self, program: CInterface, case: Case) -> bool:
        """Runs a case kernel by kernel and then whole, and tells whether the graph has a result for it."""
        method, read = self._facts.only(case.method).main, functools.partial(program.read, self._facts)
        state, reference = list(map(read, method.state)), self._references[case.method]
        self._start(program, case, state)
        try:
            stored, peaks, from_npu = self._stepped(program, method, case)
        except IndexError:
            return False
        results = [*program.read_outputs(case.method), *map(read, method.state)]
        self._start(program, case, state)
        program.run(case.method)
        if [*program.read_outputs(case.method), *map(read, method.state)] != results:
            raise _Wrong("its results change with what the arena held")
        try:
            expected = reference([*case.inputs, *state, *from_npu], stored)
        except reference_model.Undefined as error:
            if case.is_real and not reference.inexact:
                raise _Wrong(f"an integer leaves its range on a real sample ({error})") from None
            return False
        for call in method.instructions:
            if call.kernel and (name := call.kernel.tensor):
                peak = peaks[name] if name in reference.inexact else None
                problem = _difference(stored[name], expected[name], call.writes[0].dtype, peak, call.kernel.has_ties)
                if problem := reference.of_custom(name, expected | stored) if name in reference.custom else problem:
                    raise _Wrong(f"the kernel {call.op} is wrong: {problem}", call)
        for name, result, tensor in zip(
            reference.block.outputs, results, (*method.outputs, *method.state), strict=True
        ):
            if problem := _difference(result, stored.get(name, expected[name]), tensor.dtype):
                raise _Wrong(f"an output or the state is overwritten: {problem}")
        return True

    def _start(self, program: CInterface, case: Case, state: Sequence[bytes]) -> None:
        program.machine.write(program.arena, self._noise.bytes(self._facts.arenas[0]))
        for tensor, data in zip(self._facts.only(case.method).main.state, state, strict=True):
            program.machine.write(program.arena + self._facts.offset(tensor), data)
        program.write_inputs(case.method, case.inputs)

    def _stepped(
        self, program: CInterface, method: Method, case: Case
    ) -> tuple[dict[str, bytes], dict[str, float], list[bytes]]:
        """Gives each tensor as its last call left it, the largest float that its calls read, and the NPU's results."""
        stored, peaks, peak, from_npu = {}, {}, 0.0, list[bytes]()
        for number, call in zip(self._facts.calls(method.name), method.instructions, strict=True):
            floats = (np.frombuffer(program.read(self._facts, x), x.dtype) for x in call.reads if x.is_float)
            peak = max([peak, *map(_peak, floats)])
            expected = self._on_npu(program, call)
            try:
                is_in_range = program.step(number)
            except Failed as error:
                raise _Wrong(f"in the kernel {call.op}, {error}", call) from None
            if not is_in_range:
                raise _Wrong("an index is out of range on a real sample", call) if case.is_real else IndexError
            if call.kernel and (name := call.kernel.tensor):
                stored[name], peaks[name], peak = program.read(self._facts, call.writes[0]), peak, 0
            if any(program.read(self._facts, x) != data for x, data in zip(call.writes, expected, strict=False)):
                raise _Wrong(f"partition {call.delegate} gives other results than its command stream by itself", call)
            from_npu += expected
        return stored, peaks, from_npu

    def _on_npu(self, program: CInterface, call: Instruction) -> list[bytes]:
        """Gives the results that a call has to have, if it is the NPU's. `npu-mismatch` holds those to the graph."""
        if call.delegate is None:
            return []
        memories = [*(program.read(self._facts, x) for x in call.reads), *(bytes(x.bytes) for x in call.writes)]
        values = [torch.from_numpy(np.frombuffer(data, np.uint8).copy()) for data in memories]
        self._runners[self._facts.delegate_number(call)](values)
        return [x.numpy().tobytes() for x in values[len(call.reads) :]]


def _peak(values: Array) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def _difference(
    actual: bytes, expected: bytes, dtype: str, largest_operand: float | None = None, has_ties: bool = False
) -> str | None:
    """Without `largest_operand`, the two have to be equal."""
    got, wanted = (np.frombuffer(data, "uint8" if dtype == "bool" else dtype) for data in (actual, expected))
    with np.errstate(invalid="ignore"):
        is_wrong = (got != wanted) & ~(np.isnan(got) & np.isnan(wanted))
        errors, allowed = np.abs(got.astype(float) - wanted), 0
    if largest_operand is not None:
        tolerance = _OF_THE_RESULT * _peak(wanted.astype(float))
        step = _OF_THE_OPERANDS * largest_operand if dtype == "float32" else int(dtype in ("int8", "int16"))
        is_wrong, allowed = is_wrong & ~(errors <= tolerance + step), math.ceil(_OUTLIERS * got.size) if has_ties else 0
    if (count := np.count_nonzero(is_wrong)) <= allowed:
        return None
    return f"{count:,} of {got.size:,} values differ from the graph's, by up to {errors[is_wrong].max():.4g}"
