"""Defines the facts that are read from the bytes of a .pte."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, Self

from qpipe import targets
from qpipe.facts import FORWARD, Axis, Facts, Origin, Port, Repair, operators, temporary
from qpipe.facts.firmware import CpuCost, Firmware, GeneratedCall
from qpipe.facts.signature import ProgramSignature, choose_method
from qpipe.spec.target_section import TargetSpec

_PRIMITIVES_OF_ATEN = ("sym_size", "sym_numel", "_local_scalar_dense")
_ELEMENT_BYTES = {"bool": 1, "bfloat16": 2, "complex64": 8, "complex128": 16}


def element_bytes(dtype: str) -> int:
    digits = "".join(filter(str.isdigit, dtype.partition("_")[0]))
    return _ELEMENT_BYTES.get(dtype) or max(1, int(digits or 8) // 8)


class Tensor(Facts):
    id: int
    dtype: str
    shape: list[int]
    dim_order: list[int]
    arena: int | None
    offset: int
    has_data: bool
    """This is true of a constant, and of planned memory with an initial value."""
    view_of: int | None = None
    varies: bool = False
    """If this is set, `shape` is only an upper bound."""

    @property
    def base(self) -> int:
        return self.id if self.view_of is None else self.view_of

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.elements * element_bytes(self.dtype)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    def is_stored_as(self, dim_order: list[int]) -> bool:
        """Compares memory orders, ignoring axes of size one, which do not affect them."""
        if len(dim_order) != len(self.shape):
            return False
        return [x for x in self.dim_order if self.shape[x] != 1] == [x for x in dim_order if self.shape[x] != 1]

    @property
    def is_contiguous(self) -> bool:
        return self.is_stored_as(list(range(len(self.shape))))

    def __str__(self) -> str:
        return f"{self.dtype}{self.shape}"


class Slot(Facts):
    """Describes an input or output as a delegate's blob declares it. Formats differ in how much they say."""

    shape: list[int]
    element_bytes: int
    is_float: bool
    offset: int | None = None
    region: int | None = None


class Estimate(Facts):
    """Holds a compiler's estimates for one partition."""

    cycles: int
    macs: int
    sram_bytes: int
    flash_bytes: int
    dram_bytes: int
    fast_scratch_bytes: int


class StreamCheck(Facts):
    """Holds the result of running an NPU's command stream on the interpreter."""

    cases: int
    """The stream was compared with its graph on this many inputs."""
    fault: str | None = None
    operation: str | None = None
    """This is the first operation whose result differs."""
    origin: Origin | None = None
    repairs: list[Repair] = []


class EdgeTransposes(Facts):
    """Lists the inputs and outputs that a partition transposes, and what channels-last ones would save."""

    inputs: list[int]
    outputs: list[int]
    cycles: int
    ram_bytes: int


class Delegate(Facts):
    backend: str
    bytes: int
    options: dict[str, str]
    inputs: list[Slot] | None = None
    outputs: list[Slot] | None = None
    unreadable: str | None = None
    """This says what is wrong with the blob, if qpipe knows its format."""
    scratch_bytes: int = 0
    npu: str | None = None
    """The command stream says that it was compiled for this target."""
    least_release: tuple[int, int] | None = None
    """The blob needs at least this release of ExecuTorch."""
    estimate: Estimate | None = None
    stream: StreamCheck | None = None
    transposes: EdgeTransposes | None = None


class KernelFault(Facts):
    """Describes a call that a kernel's C code gets wrong or refuses, although its Python reference accepts it."""

    instruction_sets: list[str]
    problem: str
    why: str
    cause: Literal["instruction-set", "arguments", "limit"]
    """The call was made for another instruction set, has arguments that none takes, or breaks a limit."""
    fix: str | None = None


class Requirement(Facts):
    """Says that a call needs at least this release of a library, for some feature."""

    library: str
    release: tuple[int, ...]
    feature: str = ""


class Instruction(Facts):
    index: int
    op: str
    """This is a kernel such as `aten::add.out`, or a delegate's backend."""
    delegate: int | None = None
    reads: list[Tensor]
    writes: list[Tensor]
    """These include scratch buffers."""
    tensors: dict[str, Tensor] = {}
    """This has the tensor arguments by name. Like `options`, it is empty if qpipe does not know the signature."""
    options: dict[str, Any] = {}
    faults: list[KernelFault] = []
    dim_orders: dict[str, list[int]] | None = None
    """The kernel walks raw memory, and assumes these orders for its tensors."""
    needs: list[Requirement] = []
    method: str = FORWARD
    kernel: GeneratedCall | None = None
    """In a program that is plain C, every instruction is such a call."""

    @property
    def namespace(self) -> str:
        return self.op.rpartition("::")[0]

    @property
    def name(self) -> str:
        """Returns the operator without its namespace and overload."""
        return self.op.rpartition("::")[2].partition(".")[0]

    @property
    def is_primitive(self) -> bool:
        """Tells whether the runtime itself has the operator, as it does arithmetic on sizes and views that vary."""
        return self.namespace == "executorch_prim" or self.name in _PRIMITIVES_OF_ATEN

    @property
    def is_in_place(self) -> bool:
        return self.name.endswith("_")

    def may_overlap(self, result: Tensor, operand: Tensor) -> bool:
        """Tells whether it reads each part of an operand before it writes that part of its result."""
        if not self.kernel:
            return self.is_in_place and result.offset == operand.offset
        lead = {x.id: lead for x, lead in zip(self.reads, self.kernel.leads, strict=True)}.get(operand.id)
        return result.id == self.writes[0].id and lead is not None and result.offset + lead <= operand.offset

    @property
    def quantizes(self) -> bool:
        return operators.quantizes(self.name)

    @property
    def dequantizes(self) -> bool:
        return operators.dequantizes(self.name)

    @property
    def temporary_bytes(self) -> int:
        return temporary.bytes_taken(self)

    @property
    def converts(self) -> bool:
        return self.quantizes or self.dequantizes


class Allocators(Facts):
    """Counts the bytes that the runtime takes from its allocators to load and run a method."""

    method: int
    temporary: int
    """This includes the NPU's scratch."""
    announced: int
    """The temporary allocator has to claim this size. With less, looking up a kernel uses the method allocator."""


class Method(Facts):
    name: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    state: list[Tensor]
    """These planned tensors have an initial value, or are read before anything in the call writes them."""
    instructions: list[Instruction]
    delegates: list[Delegate]
    arenas: list[int]
    """These are sizes in bytes, indexed by `Tensor.arena`. The first is never used."""
    allocators: dict[int, Allocators]
    """The keys are the bits in a pointer: 32 and 64."""
    branches: bool
    cost: CpuCost | None = None

    def temporary_bytes(self, call: Instruction) -> int:
        return call.temporary_bytes if call.delegate is None else self.delegates[call.delegate].scratch_bytes


def _any_axis(tensor: Tensor, name: str) -> list[Axis]:
    """Treats every axis as varying from 1 up, since a .pte does not say which of a tensor's axes vary."""
    sizes = enumerate(tensor.shape if tensor.varies else ())
    return [Axis(axis=axis, name=f"{name}_{axis}", min=1, max=size) for axis, size in sizes if size > 1]


class ProgramFacts(Facts):
    sha256: str
    bytes: int
    methods: list[Method]
    constants: dict[str, Any]
    """These are the values of the methods that only return a number."""
    without_kernel: list[str]
    """No kernel library of ExecuTorch has these operators."""
    overlay: bool = False
    """The arena and the temporary allocator start at one address. The .pte itself does not record this."""
    repairs: list[Repair] = []
    """These are the optimizations of the partitions' graphs, and of the file itself."""
    firmware: Firmware | None = None
    """If this is set, the program is plain C. `bytes` is then its flash, and `sha256` a digest of its text."""

    @property
    def main(self) -> Method:
        return next((method for method in self.methods if method.name == FORWARD), self.methods[0])

    def choose(self, name: str | None) -> str:
        return choose_method(name, [method.name for method in self.methods])

    def only(self, name: str) -> Self:
        """Returns the program as if it had no other method."""
        return self.model_copy(update={"methods": [method for method in self.methods if method.name == name]})

    def ports(self, method: Method, side: str) -> list[Port]:
        """Lists a method's `input`s or `output`s, with the scales that the program's constant methods give."""

        def constant(index: int, key: str) -> Any:
            name = f"{side}{index}_{key}"
            unprefixed = self.constants.get(name) if method is self.main else None
            return self.constants.get(f"{method.name}_{name}", unprefixed)

        return [
            Port(
                name=f"{side}_{at}",
                shape=x.shape,
                dtype=x.dtype,
                dim_order=x.dim_order,
                scale=constant(at, "scale"),
                zero_point=constant(at, "zp"),
                method=method.name,
                varies=_any_axis(x, f"{side}_{at}"),
            )
            for at, x in enumerate(method.inputs if side == "input" else method.outputs)
        ]

    def signature(self, name: str) -> ProgramSignature:
        (method,) = self.only(name).methods
        return ProgramSignature(
            methods=[name], inputs=self.ports(method, "input"), outputs=self.ports(method, "output")
        )

    def knowing(self, **by_delegate: Sequence[object]) -> Self:
        """Returns a copy in which each delegate has the given fields. A value of None changes nothing."""
        updates = (dict(zip(by_delegate, values, strict=True)) for values in zip(*by_delegate.values(), strict=True))

        def updated(delegate: Delegate) -> Delegate:
            return delegate.model_copy(update={key: x for key, x in next(updates, {}).items() if x is not None})

        methods = [x.model_copy(update={"delegates": list(map(updated, x.delegates))}) for x in self.methods]
        return self.model_copy(update={"methods": methods})

    def instructions(self) -> Iterator[Instruction]:
        for method in self.methods:
            yield from method.instructions

    def calls(self, method: str) -> range:
        """Numbers a method's instructions among those of all methods."""
        first = sum(len(x.instructions) for x in itertools.takewhile(lambda x: x.name != method, self.methods))
        return range(first, first + len(self.only(method).main.instructions))

    def offset(self, tensor: Tensor) -> int:
        """Gives a planned tensor's place, with the arenas laid end to end."""
        return sum(self.arenas[: (tensor.arena or 1) - 1]) + tensor.offset

    @property
    def delegates(self) -> list[Delegate]:
        return [delegate for method in self.methods for delegate in method.delegates]

    @property
    def owned_delegates(self) -> list[tuple[str, Delegate]]:
        return [(method.name, delegate) for method in self.methods for delegate in method.delegates]

    def delegate_number(self, call: Instruction) -> int:
        """Numbers a delegate among those of all methods, as the files in delegates/ do."""
        earlier = itertools.takewhile(lambda method: method.name != call.method, self.methods)
        return sum(len(method.delegates) for method in earlier) + (call.delegate or 0)

    @property
    def operators(self) -> list[str]:
        """Lists every kernel that firmware has to select. The runtime always has the primitives."""
        return sorted({call.op for call in self.instructions() if call.namespace and not call.is_primitive})

    @property
    def cpu_operators(self) -> int:
        """Counts the calls of kernels, without conversions to and from float."""
        operators = self.operators
        return sum(
            bool(x.kernel or x.op in operators) and not x.converts for x in self.instructions() if x.delegate is None
        )

    @property
    def arenas(self) -> list[int]:
        """Returns the sizes of arenas that all methods can share."""
        return [max(sizes) for sizes in itertools.zip_longest(*(x.arenas[1:] for x in self.methods), fillvalue=0)]

    @property
    def arena_bytes(self) -> int:
        """Sums the arenas. Methods can share them, unless one keeps its state in the first."""
        if any(tensor.arena == 1 for method in self.methods for tensor in method.state):
            return sum(size for method in self.methods for size in method.arenas)
        return sum(self.arenas)

    @property
    def scratch_bytes(self) -> int:
        """Returns the largest scratch, since partitions run one at a time and share it."""
        return max((delegate.scratch_bytes for delegate in self.delegates), default=0)

    @property
    def estimates(self) -> list[Estimate]:
        return [delegate.estimate for delegate in self.delegates if delegate.estimate]

    @property
    def fast_scratch_bytes(self) -> int:
        return max((estimate.fast_scratch_bytes for estimate in self.estimates), default=0)

    @property
    def ram_bytes(self) -> int:
        if self.overlay:
            return max(self.arena_bytes, self.scratch_bytes) + self.fast_scratch_bytes
        return self.arena_bytes + self.scratch_bytes + self.fast_scratch_bytes

    def allocators(self, bits: int) -> Allocators:
        each = [method.allocators[bits] for method in self.methods]
        return Allocators(
            method=functools.reduce(lambda end, x: end + -end % 8 + x.method, each, 0),  # each starts with its values
            temporary=max((x.temporary for x in each), default=0),
            announced=max((x.announced for x in each), default=0),
        )

    @property
    def runtime_ram_bytes(self) -> int:
        """Returns what the allocators add to `ram_bytes` on a 32-bit core, or in plain C the stack and variables."""
        if self.firmware:
            return max(self.firmware.static_bytes - self.arena_bytes, 0) + self.firmware.stack_bytes
        allocators = self.allocators(32)
        counted = self.ram_bytes - self.fast_scratch_bytes if self.overlay else self.scratch_bytes
        return allocators.method + max(allocators.temporary - counted, 0)

    def resident_bytes(self, target: TargetSpec) -> int:
        """Returns the program's own size if it has to lie in RAM, and otherwise 0."""
        return self.bytes if self.delegates and target.family.keeps_program_in_ram(target) else 0

    def total_ram_bytes(self, target: TargetSpec) -> int:
        return self.ram_bytes + self.runtime_ram_bytes + self.resident_bytes(target)

    @property
    def heap_user(self) -> str | None:
        """Names a backend that takes heap memory, which no figure here counts."""
        return next((x.backend for x in self.delegates if targets.delegate_kind(x.backend).uses_heap), None)

    @property
    def npu_cycles(self) -> int | None:
        """Returns the cycles of the slowest method."""
        each = (sum(x.estimate.cycles for x in method.delegates if x.estimate) for method in self.methods)
        return max(each) if self.estimates else None

    @property
    def cpu_cycles(self) -> int | None:
        """Returns the cycles of the slowest method, if the program is plain C."""
        return max((method.cost.cycles for method in self.methods if method.cost), default=None)

    def latency_ms(self, target: TargetSpec) -> float | None:
        cycles = (self.cpu_cycles or 0) + (self.npu_cycles or 0)
        return cycles / target.clock * 1000 if cycles and target.clock else None


class CompiledStreams(Facts):
    """Describes the .pte from which a standalone program takes its NPU's command streams."""

    program: ProgramFacts
