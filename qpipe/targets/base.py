"""Defines what the driver knows of a target, of its delegate and of its kernels."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Protocol

from pydantic import BaseModel, ConfigDict

from qpipe.errors import ToolError, suggest

ALL_SCHEMES = ("a8w8", "a16w8", "a8w4")
ALL_IO = ("float", "int8", "uint8", "int16")
Feature = Literal["integer-kernels", "integer-only", "microcontroller", "tosa-delegate"]
"""A pass may require a target that computes on codes; that falls back to slow portable kernels for any float work;
that is a microcontroller; or whose delegate takes TOSA graphs."""
CodeSize = int | tuple[int, int, int]
"""Code takes so many bytes of flash: one figure for all instruction sets, or one for each of `INSTRUCTION_SETS`."""


class Capabilities(BaseModel):
    """Holds what passes need to know of a target. They ask this, and never its name."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    features: tuple[Feature, ...] = ()
    """A target has its family's features besides these."""
    lacks: tuple[str, ...] = ()
    """It has no integer kernel for these operators, whatever its quantizer says. They go by their plain names."""
    takes_float: bool = False
    """Its delegate mixes float with codes, so what stays in float costs no trip to the CPU."""
    decomposes_floats: bool = False
    """It has no kernels to fall back on, so layers that stay in float need the lowerings too."""
    folds_constants: bool = False
    """Its own lowering computes ahead of time what depends on weights alone."""
    shares_weights: bool = True
    """Several quantized layers may use one weight."""
    takes_numbers: bool = True
    """Its arithmetic takes a number as an operand."""
    takes_batches: bool = True
    """It pools more than one picture at a time."""
    has_dot_products: bool = False
    """Many small products of two tensors cost no more than one large one."""
    transposes_cheaply: bool = False
    """A transpose costs no more than one multiplication for each element."""
    transposed_strides: tuple[int, ...] | None = None
    """Its transposed convolution takes these strides, equal on both axes, or any if this is None."""
    pads_transposed_outputs: bool = True
    resize_factors: tuple[int, ...] | None = None
    """It upsamples one picture by these factors, or by any if this is None."""
    chooses_on_cpu: bool = False
    """It leaves comparisons, `argmax` and the picking of rows to portable kernels."""
    longest_softmax: int | None = None
    """Its kernel takes rows of so many elements, and a longer one is computed in float."""
    release: tuple[int, int] | None = None
    """The firmware has this release of ExecuTorch, if the spec names one. Passes see it from the `edge` point on."""

    def has_release(self, release: tuple[int, int]) -> bool:
        """Tells whether the program may use what came with a release of ExecuTorch."""
        return self.release is None or self.release >= release


class CompilerSettings(BaseModel):
    """Holds the settings that a backend's compiler gets in the serialize stage."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    options: dict[str, str] = {}
    flags: list[str] = []
    config: Path | None = None


class HostDriver(Protocol):
    """Lets the runtime in ExecuTorch's wheel run a delegate that qpipe would otherwise emulate."""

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
    """Describes a kind of delegate, in a program from any source."""

    id: str
    """The .pte names it so."""
    support: str | None = None
    """This is the `module:Class` of the worker's `DelegateSupport`, which reads and runs its blobs."""
    library: str | None = None
    """Firmware links this CMake target for it."""
    runs_in: Literal["emulation", "runtime"] = "emulation"
    """On the host it runs in its support, or in the runtime of ExecuTorch's wheel."""
    driver: HostDriver | None = None
    place: Literal["npu", "delegate"] = "delegate"
    """`qpipe trace` shows its layers under this word."""
    estimator: str | None = None
    """The report credits this tool with its cycles."""
    is_compiled: bool = False
    """Its blob is compiled from a graph in delegates/, so a build has to tie the two together."""
    has_streams: bool = False
    """Its blob is a command stream, which `npu-mismatch` compares with that graph."""
    follows_dim_order: bool = False
    """Without this, it takes every tensor to be contiguous."""
    keeps_clamps: bool = False
    """Without this, it folds a clamp into the operator before it, and trusts the output's range."""
    copies_io: bool = False
    """It copies all inputs to their slots in its scratch, runs, and then copies the outputs from theirs."""
    handle_bytes: int = 0
    """Its backend may take this from the method allocator for each partition."""
    uses_heap: bool = True
    """Its backend takes further memory, which qpipe cannot count."""
    option: str | None = None
    """This option of ExecuTorch's builds `library`."""
    flash_bytes: CodeSize = 0
    """Its backend adds this to a microcontroller's firmware, without the hardware's driver."""


@dataclass(frozen=True)
class KernelLibrary:
    """Describes the CPU kernels of one namespace."""

    namespace: str
    library: str
    """Firmware links this CMake target for them."""
    option: str
    """This option of ExecuTorch's builds that target."""
    manifest: str
    """This file lists them, within ExecuTorch's source and its wheel."""
    support: str | None = None
    """This is the `module:Class` of the worker's `KernelSupport`, if the runtime in ExecuTorch's wheel lacks them."""
    takes_codes: bool = False
    flash_bytes: Mapping[str, CodeSize] = field(default_factory=dict, hash=False)
    """A kernel, such as `add.out`, adds this to firmware that has no other. One that is not listed gets the median."""
    new_arguments: Mapping[str, Mapping[str, tuple[int, int]]] = field(default_factory=dict, hash=False)
    """A kernel gained these with a release. A call with one fails before that, and a call without it from then on."""

    def has(self, op: str) -> bool:
        return op.startswith(f"{self.namespace}::")


class NpuSetting(BaseModel):
    """Says what a program was compiled for, and what firmware therefore has to be configured for."""

    name: str
    model: str
    product: int
    macs: int
    system_config: str
    memory_mode: str
    has_dedicated_sram: bool


@dataclass(frozen=True)
class Target:
    """Describes hardware to build for. A plugin adds a target through the entry point `qpipe.targets`."""

    name: str
    family: str
    backend: str
    """This is the `module:Class` of the worker's backend."""
    schemes: tuple[str, ...] = ("a8w8",)
    io: tuple[str, ...] = ("float",)
    options: tuple[str, ...] = ()
    """These keys under `target:` apply, besides `name`."""
    runs_float: bool = True
    delegates: bool = True
    hardware: str | None = None
    """In a family of several chips, it is this built-in target under whatever name."""
    delegate_kind: DelegateKind | None = None
    """Only a backend with a delegate of its own needs this."""
    capabilities: Capabilities | None = None
    """By default it has its family's."""
    sizes_may_vary: bool = False
    """Its kernels and its delegate take tensors that are smaller than was planned."""

    @staticmethod
    def like(hardware: str, name: str, **differences: Any) -> "Target":
        """Makes a board that is a built-in target under another name, and perhaps with other fields."""
        from qpipe import targets  # which imports this module

        if not (model := targets.built_in(hardware)):
            raise ToolError(f'there is no built-in target "{hardware}"', hint=suggest(hardware, targets.BUILT_IN))
        return replace(model, name=name, **differences)

    @property
    def chip(self) -> str:
        """Gives the name that the toolchain knows it by."""
        return self.hardware or self.name

    @property
    def npu(self) -> bool:
        """Tells whether its delegate runs command streams on an NPU."""
        from qpipe import targets

        return bool((delegate := targets.delegate_of(self)) and delegate.has_streams)

    @property
    def has_narrow_weights(self) -> bool:
        return "a8w4" in self.schemes

    @property
    def has_precisions(self) -> bool:
        """Tells whether `scheme: auto` has anything to choose from."""
        return len(set(self.schemes) - {"dynamic"}) > 1
