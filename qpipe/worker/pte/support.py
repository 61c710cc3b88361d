"""Defines the hooks through which a backend explains its delegates and kernels, in a program from any source."""

import functools
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from qpipe import targets
from qpipe.facts import program
from qpipe.facts.operators import plain_name
from qpipe.facts.program import Estimate, Instruction, Slot, StreamCheck
from qpipe.jobs import Probe

Runner = Callable[[list[Tensor]], None]
"""A runner takes a delegate's inputs and then its outputs, which it fills. They are the runtime's own memory."""


class CannotRun(Exception):
    """The host lacks something. That says nothing about the program."""


class Failed(Exception):
    """The program does not load, or does not run."""


@dataclass(frozen=True)
class Payload:
    """Holds one delegate of a program."""

    id: str
    index: int
    blob: bytes
    options: dict[str, str]
    """These are its compile specs."""
    named_data: Mapping[str, bytes] = field(default_factory=dict)
    folder: Path | None = None
    """This is the build's delegates/, if that is at hand."""

    def graph(self) -> bytes:
        """Gives what the blob was compiled from."""
        if not (self.folder and (file := self.folder / f"{self.index}.tosa").is_file()):
            missing = f"delegates/{self.index}.tosa is not beside the file"
            raise CannotRun(f"this machine cannot run {self.id} blobs, and {missing}")
        return file.read_bytes()


@dataclass(frozen=True)
class ScratchUse:
    """Says for how long something lies in a delegate's scratch. Times count in the compiler's own units."""

    role: Literal["input", "result", "weights"]
    tensor: str
    """This is a name in `Placement.tensors`, perhaps with a suffix. For weights, it is that of their layer's result."""
    bytes: int
    first: int
    last: int


@dataclass(frozen=True)
class Signature:
    """Holds what a blob says of itself, which `delegate-boundary` compares with the program."""

    inputs: list[Slot]
    outputs: list[Slot]
    scratch_bytes: int = 0
    npu: str | None = None
    least_release: tuple[int, int] | None = None


@dataclass(frozen=True)
class DriverJob:
    """Holds what an NPU's driver needs to run a delegate, whose inputs and outputs lie in its scratch."""

    payload: bytes
    constants: bytes
    scratch_bytes: int
    input_offsets: list[int]
    output_offsets: list[int]


class AddressSpace(ABC):
    @abstractmethod
    def read(self, address: int, size: int) -> bytes: ...

    @abstractmethod
    def write(self, address: int, data: bytes) -> None: ...


class StandInDriver(ABC):
    """Takes the place of an NPU and its driver while a standalone program runs."""

    engine: ClassVar[str]
    folder: ClassVar[Path]
    """This has the driver's header, and C that turns each job into a request."""

    @abstractmethod
    def serve(self, memory: AddressSpace, request: int) -> None:
        """Does the job that lies at an address, or raises `Failed`."""


class DelegateSupport:
    """Each hook is optional, but for `runner` where the runtime in ExecuTorch's wheel lacks the delegate."""

    def engine(self, native: bool) -> str | None:
        """Names what computes its outputs on the host, for the report."""
        return None

    def read(self, blob: bytes) -> Signature | None:
        """Any exception means that the blob is damaged."""
        return None

    def runner(self, payload: Payload) -> Runner:
        """It is made once, and called for each sample."""
        raise CannotRun(f"this machine has nothing to run {payload.id} with")

    def estimate(self, payload: Payload) -> Estimate | None:
        """Gives its cost, where the compiler has given none."""
        return None

    def cycles_by_tensor(self, payload: Payload) -> list[tuple[str, int]]:
        """Gives `qpipe trace` the cycles by the names in `Placement.tensors`, perhaps with a suffix such as `_1`."""
        return []

    def scratch(self, payload: Payload) -> dict[str, list[ScratchUse]]:
        """Gives what lies in each of its memories, by the name that a finding about RAM uses for it."""
        return {}

    def unproven(self, payload: Payload) -> str | None:
        """Says why the graph that `runner` would use is not the one behind the blob, if it is not."""
        return None

    def probe(self, job: Probe, out: Path) -> None:
        """For a kind with streams, writes what each partition has to give, as `<index>.npz`."""

    def driver_job(self, payload: Payload) -> DriverJob | None:
        """For a kind with streams, takes a blob apart for a standalone program."""
        return None

    def driver(self) -> StandInDriver | None:
        return None

    def check_stream(self, payload: Payload) -> StreamCheck | None:
        """For a kind with streams, checks one in a file from elsewhere."""
        return None


class KernelSupport:
    """Importing a subclass registers its operators with torch."""

    engine: ClassVar[str]
    approximated: ClassVar[tuple[str, ...]] = ()
    """For these kernels, `call` may be a step away from the device."""
    later_arguments: ClassVar[tuple[str, ...]] = ()
    """Its kernels have gained these since ExecuTorch 1.1. The latest comes first."""

    def describe(self, call: Instruction, constant: Callable[[program.Tensor], Any]) -> Instruction:
        """Adds to a call what only this library knows of it. `constant` gives a tensor's values."""
        return call

    def call(self, op: str, values: list[Any]) -> None:
        raise NotImplementedError


class _OwnOperators(KernelSupport):
    """Runs qpipe's operators, which a lowered program has until C is generated for them."""

    engine = "PyTorch"

    def call(self, op: str, values: list[Any]) -> None:
        *arguments, result, _ = values
        result.copy_(getattr(torch.ops.qpipe, plain_name(op))(*arguments))


@functools.cache
def for_delegate(id: str) -> DelegateSupport:
    name = targets.delegate_kind(id).support
    support: DelegateSupport = pkgutil.resolve_name(name)() if name else DelegateSupport()
    return support


@functools.cache
def for_kernel(op: str) -> KernelSupport | None:
    """Gives None for a kernel that the host's runtime has itself."""
    if op.startswith("qpipe::"):
        return _OwnOperators()
    library = targets.kernel_library(op)
    return pkgutil.resolve_name(library.support)() if library and library.support else None
