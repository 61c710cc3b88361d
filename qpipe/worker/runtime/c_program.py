"""Runs a program that is plain C, through the functions that firmware calls."""

import ctypes
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from qpipe.c_api import names
from qpipe.facts import Port, own, program
from qpipe.facts.program import Instruction, Method, ProgramFacts, element_bytes
from qpipe.facts.signature import ProgramSignature
from qpipe.worker.pte.support import Failed, StandInDriver
from qpipe.worker.runtime.executable import Executable, Watcher
from qpipe.worker.runtime.machine import Host, Processor

_INDEX_ERROR = -8


class CInterface:
    """Calls a program on some machine. Inputs and outputs are raw bytes."""

    def __init__(self, machine: Processor, symbol: str, signature: ProgramSignature) -> None:
        self.machine, self.symbol, self.signature = machine, symbol, signature
        self._scopes = names.scopes(symbol, signature)

    def function(self, method: str, name: str) -> str:
        return f"{self._scopes[method].symbol}_{name}"

    def init(self) -> None:
        weights = [self.machine.call(name) for name in [f"{self.symbol}_weights_file"] if self.machine.has(name)]
        require_ok(self.machine.call(f"{self.symbol}_init", *weights))
        self.arena = self.machine.call(f"{self.symbol}_arena")

    def write_inputs(self, method: str, inputs: Sequence[bytes]) -> None:
        for at, (data, port) in enumerate(zip(inputs, own(self.signature.inputs, method), strict=True)):
            if len(data) != _bytes(port):
                raise Failed(f"it takes {_bytes(port)} bytes as input {at}, and is given {len(data)}")
            self.machine.write(self.machine.call(self.function(method, f"input_{at}")), data)

    def run(self, method: str) -> None:
        require_ok(self.machine.call(self.function(method, "run")))

    def step(self, number: int) -> bool:
        """Makes one call of a kernel, and tells whether its indices were in range."""
        return not ctypes.c_int32(self.machine.call(f"{self.symbol}_call", self.arena, number)).value

    def read_outputs(self, method: str) -> list[bytes]:
        ports = enumerate(own(self.signature.outputs, method))
        return [
            self.machine.read(self.machine.call(self.function(method, f"output_{at}")), _bytes(x)) for at, x in ports
        ]

    def read(self, facts: ProgramFacts, tensor: program.Tensor) -> bytes:
        return self.machine.read(self.arena + facts.offset(tensor), tensor.bytes)


def entry_points(symbol: str, signature: ProgramSignature, *, has_weights_file: bool = False) -> Iterator[str]:
    """Names the functions that any firmware calls, and those that stepping through a method takes."""
    yield from (
        f"{symbol}_{name}" for name in ("init", "arena", "call", *(["weights_file"] if has_weights_file else []))
    )
    for method, scope in names.scopes(symbol, signature).items():
        yield f"{scope.symbol}_run"
        for side, ports in (("input", signature.inputs), ("output", signature.outputs)):
            yield from (f"{scope.symbol}_{side}_{at}" for at in range(len(own(ports, method))))


def require_ok(status: int) -> None:
    if code := ctypes.c_int32(status).value:
        raise Failed("an index is out of range" if code == _INDEX_ERROR else f"it returns the status {code}")


def signature_of(facts: ProgramFacts) -> ProgramSignature:
    """Gives the types and shapes that the program has, whatever the spec asked for."""
    inputs, outputs = (
        [x for method in facts.methods for x in facts.ports(method, side)] for side in ("input", "output")
    )
    return ProgramSignature(methods=[method.name for method in facts.methods], inputs=inputs, outputs=outputs)


class CProgram(Executable):
    """Runs the C on the host. Watching its calls takes `facts`."""

    def __init__(
        self,
        library: Path,
        symbol: str,
        signature: ProgramSignature,
        has_state: bool,
        driver: StandInDriver | None,
        facts: ProgramFacts | None = None,
    ) -> None:
        self._library, self._symbol, self._driver = library, symbol, driver
        self._signature, self._has_state, self._facts = signature, has_state, facts
        self._watcher: Watcher | None = None

    @property
    def engines(self) -> list[str]:
        return ["the generated C, compiled for the host", *([self._driver.engine] if self._driver else [])]

    @property
    def has_state(self) -> bool:
        return self._has_state

    def prepare(self) -> None:
        pass

    def load(self) -> None:
        self._interface = CInterface(Host(self._library), self._symbol, self._signature)
        self._interface.machine.attach(self._driver)
        self.restart()

    def load_watched(self, methods: Sequence[Method], watcher: Watcher) -> None:
        self._watcher = watcher
        self.load()

    def restart(self) -> None:
        self._interface.init()

    def call(self, method: str, inputs: Sequence[Tensor]) -> list[Tensor]:
        typed = (
            x.to(getattr(torch, port.dtype))
            for x, port in zip(inputs, own(self._signature.inputs, method), strict=True)
        )
        self._interface.write_inputs(method, [x.numpy().tobytes() for x in typed])
        if self._watcher and self._facts:
            for number, instruction in zip(
                self._facts.calls(method), self._facts.only(method).instructions(), strict=True
            ):
                self._watch(number, instruction, self._facts, self._watcher)
        else:
            self._interface.run(method)
        return list(map(_tensor, self._interface.read_outputs(method), own(self._signature.outputs, method)))

    def _watch(self, number: int, instruction: Instruction, facts: ProgramFacts, watcher: Watcher) -> None:
        """Makes a call, whose result may overwrite its operands."""
        operands = [_tensor(self._interface.read(facts, x), x) for x in instruction.reads]
        require_ok(0 if self._interface.step(number) else _INDEX_ERROR)
        if instruction.kernel and instruction.kernel.tensor:
            watcher(instruction, [*operands, *(_tensor(self._interface.read(facts, x), x) for x in instruction.writes)])


def _bytes(port: Port) -> int:
    return math.prod(port.shape) * element_bytes(port.dtype)


def _tensor(data: bytes, like: Port | program.Tensor) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, like.dtype).reshape(like.shape).copy())
