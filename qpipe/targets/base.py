"""What the driver knows of a target, of its delegate and of its kernels."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Protocol

from pydantic import BaseModel, ConfigDict

from qpipe.errors import ToolError, suggest

ALL_SCHEMES = ("a8w8", "a16w8", "a8w4")
ALL_IO = ("float", "int8", "uint8", "int16")
Feature = Literal["integer-kernels", "integer-only", "microcontroller", "tosa-delegate"]
"""A pass may require a target that computes on codes; that falls back to slow portable kernels for any float work;
that is a microcontroller; or whose delegate takes TOSA graphs."""


class Capabilities(BaseModel):
    """What passes need to know of a target. They ask this, and never its name."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    features: tuple[Feature, ...] = ()
    """A target has its family's features besides these."""
    lacks: tuple[str, ...] = ()
    """Operators, by their plain names, that it has no integer form of, whatever its quantizer says."""
    takes_float: bool = False
    """Whether its delegate mixes float with codes, so that what stays in float costs no trip to the CPU."""
    folds_constants: bool = False
    """Whether its own lowering computes ahead of time what depends on weights alone."""
    shares_weights: bool = True
    """Whether several quantized layers may use one weight."""
    takes_numbers: bool = True
    """Whether its arithmetic takes a number as an operand."""
    takes_batches: bool = True
    """Whether it pools more than one picture at a time."""
    has_dot_products: bool = False
    """Whether many small products of two tensors cost no more than one large one."""
    transposes_cheaply: bool = False
    """Whether a transpose costs no more than one multiplication for each element."""
    transposed_strides: tuple[int, ...] | None = None
    """Those that its transposed convolution has, for both axes alike. None for any."""
    pads_transposed_outputs: bool = True
    resize_factors: tuple[int, ...] | None = None
    """Likewise for upsampling, of one picture."""
    chooses_on_cpu: bool = False
    """Whether it leaves comparisons, `argmax` and the picking of rows to portable kernels."""
    longest_softmax: int | None = None
    """Its kernel takes rows of so many elements, and a longer one is computed in float."""


class CompilerSettings(BaseModel):
    """A backend's compiler gets these in the serialize stage."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    options: dict[str, str] = {}
    flags: list[str] = []
    config: Path | None = None


class HostDriver(Protocol):
    """With this on the host, the runtime in ExecuTorch's wheel runs a delegate that qpipe would otherwise emulate."""

    name: str

    def is_available(self) -> bool: ...

    def describe(self) -> str:
        """Says how the delegate runs on this machine, for `qpipe doctor`."""

    def library_path(self) -> dict[str, str]:
        """Gives the variables that the dynamic loader reads when the worker starts."""

    def environment(self) -> dict[str, str]:
        """Gives the variables that have to be set before a program is loaded."""


@dataclass(frozen=True)
class DelegateKind:
    """A kind of delegate, in a program from any source."""

    id: str
    """As the .pte names it."""
    support: str | None = None
    """`module:Class` of the worker's `DelegateSupport`, which reads and runs its blobs."""
    library: str | None = None
    """The CMake target that firmware links for it."""
    runs_in: Literal["emulation", "runtime"] = "emulation"
    """On the host it runs in its support, or in the runtime of ExecuTorch's wheel."""
    driver: HostDriver | None = None
    place: Literal["npu", "delegate"] = "delegate"
    """How `qpipe trace` shows its layers."""
    estimator: str | None = None
    """Whom the report credits with its cycles."""
    is_compiled: bool = False
    """Whether its blob is compiled from a graph in delegates/, so that a build has to tie the two together."""
    has_streams: bool = False
    """Whether its blob is a command stream, which `npu-mismatch` holds to that graph."""
    follows_dim_order: bool = False
    """Otherwise it takes every tensor to be contiguous."""
    keeps_clamps: bool = False
    """Otherwise it folds a clamp into the operator before it, and trusts the output's range."""
    copies_io: bool = False
    """Whether it copies all inputs to their slots in its scratch, runs, and then copies the outputs from theirs."""
    handle_bytes: int = 0
    """What its backend may take from the method allocator for each partition."""
    uses_heap: bool = True
    """Whether its backend takes further memory, which qpipe cannot count."""
    option: str | None = None
    """The option of ExecuTorch's that builds `library`."""


@dataclass(frozen=True)
class KernelLibrary:
    """The CPU kernels of one namespace."""

    namespace: str
    library: str
    """The CMake target that firmware links for them."""
    option: str
    """The option of ExecuTorch's that builds that target."""
    manifest: str
    """The file that lists them, within ExecuTorch's source and its wheel."""
    support: str | None = None
    """`module:Class` of the worker's `KernelSupport`, if the runtime in ExecuTorch's wheel lacks them."""
    takes_codes: bool = False

    def has(self, op: str) -> bool:
        return op.startswith(f"{self.namespace}::")


@dataclass(frozen=True)
class NpuSetting:
    """What a program was compiled for, and what firmware therefore has to be configured for."""

    name: str
    model: str
    product: int
    macs: int
    system_config: str
    memory_mode: str
    has_dedicated_sram: bool


@dataclass(frozen=True)
class Target:
    """A plugin adds one through the entry point `qpipe.targets`."""

    name: str
    family: str
    backend: str
    """`module:Class` of the worker's backend."""
    schemes: tuple[str, ...] = ("a8w8",)
    io: tuple[str, ...] = ("float",)
    options: tuple[str, ...] = ()
    """The keys under `target:` that apply, besides `name`."""
    runs_float: bool = True
    delegates: bool = True
    hardware: str | None = None
    """In a family of several chips: the built-in target that this one is, under whatever name."""
    delegate_kind: DelegateKind | None = None
    """For a backend with a delegate of its own."""
    capabilities: Capabilities | None = None
    """By default its family's."""
    sizes_may_vary: bool = False
    """Whether its kernels and its delegate take tensors that are smaller than was planned."""

    @staticmethod
    def like(hardware: str, name: str, **differences: Any) -> "Target":
        """A board that is a built-in target under another name, and perhaps with other fields."""
        from qpipe import targets  # which imports this module

        if not (model := targets.built_in(hardware)):
            raise ToolError(f'there is no built-in target "{hardware}"', hint=suggest(hardware, targets.BUILT_IN))
        return replace(model, name=name, **differences)

    @property
    def chip(self) -> str:
        """The name that the toolchain knows it by."""
        return self.hardware or self.name

    @property
    def has_narrow_weights(self) -> bool:
        return "a8w4" in self.schemes

    @property
    def has_precisions(self) -> bool:
        """Whether `scheme: auto` has anything to choose from."""
        return len(set(self.schemes) - {"dynamic"}) > 1
