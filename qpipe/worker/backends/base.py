"""Defines what a backend is. The base class is the portable target, with no quantizer and no delegate."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from executorch.exir import EdgeCompileConfig, EdgeProgramManager, to_edge_transform_and_lower
from executorch.exir.backend.partitioner import Partitioner
from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from executorch.exir.pass_manager import ExportedProgramPassManager
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from qpipe.facts import Origin
from qpipe.facts.firmware import EmulationFacts
from qpipe.facts.precision import Choice
from qpipe.facts.program import EdgeTransposes, Estimate, ProgramFacts, StreamCheck
from qpipe.jobs import Emulate, Generate, Profile
from qpipe.targets.base import CompilerSettings
from qpipe.worker import backends
from qpipe.worker.passes.manager import PassManager
from qpipe.worker.pte.support import DelegateSupport, Payload, Signature
from qpipe.worker.quantize.plan import Plan

__all__ = ["Backend", "Choice", "Compiled", "DelegateSupport", "Hooks", "Partition", "Payload", "Plan", "Signature"]

Programs = ExportedProgram | dict[str, ExportedProgram]
"""Several programs go by the names of their methods."""


@dataclass(frozen=True)
class Hooks:
    """A backend calls these to let the lower stage run its passes."""

    edge: Callable[[ExportedProgram], bool]
    partitioned: Callable[[GraphModule], object]
    tosa: Callable[[GraphModule], bool]
    keeps_on_cpu: Callable[[Node], bool]
    only_copies: Callable[[Node], bool]
    """No delegate takes these nodes, even one that runs on the CPU."""
    options: dict[str, Any]
    """These are further arguments for `to_edge_transform_and_lower`."""
    rounds_twice: bool = False
    """The model comes from a file whose runtime does so."""
    refusals: dict[Node, str] = field(default_factory=dict)
    """The backend notes here why its partitioner left a node out."""
    tensor_names: list[dict[str, str]] = field(default_factory=list)
    """The backend notes here, for each partition, the call that each TOSA tensor comes from."""

    def edge_pass(self) -> Any:
        """Gives a class, since that is what the Cortex-M pass manager takes."""
        edge = self.edge

        class EdgeFixes(ExportedProgramPassBase):  # type: ignore[misc]
            def call(self, program: ExportedProgram) -> Any:
                return ExportedProgramPassResult(program, edge(program))

        return EdgeFixes


@dataclass(frozen=True)
class Partition:
    """Holds one delegate, on its way from a TOSA graph to a blob."""

    graph: bytes
    options: dict[str, str]
    folder: Path
    expected: Path | None
    """The probe step wrote the results that it has to give into this file. An estimate has none, and is not checked."""
    passes: PassManager
    origins: dict[str, Origin]
    """The keys are the names of tensors."""


@dataclass(frozen=True)
class Compiled:
    blob: bytes
    estimate: Estimate | None = None
    graph: bytes | None = None
    """The blob was compiled from this, if that is not the graph that was given."""
    stream: StreamCheck | None = None
    transposes: EdgeTransposes | None = None


class Backend:
    delegate: ClassVar[str | None] = None
    """Its delegates have this id, if their payload is a TOSA graph until the serialize stage compiles it."""
    segments: ClassVar[bool] = False
    """Payloads go after the flatbuffer, where a runtime with a file system can free them."""

    def __init__(self, profile: Profile) -> None:
        self.profile = profile

    def annotated(self) -> frozenset[Any]:
        """Lists the ATen operators that the quantizer knows."""
        return frozenset()

    def quantizer(self, plan: Plan) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no quantizer")

    def weight_bytes(self, codes: Tensor, bits: int, *, is_depthwise: bool) -> int:
        """Estimates what a weight of `[outputs, taps, inputs]` adds to a program."""
        return codes.numel() // 2 if bits <= 4 else codes.numel()

    def finish(self, module: GraphModule) -> None:
        """Changes the graph just before it is exported for lowering. A fix at the point `final` does the same."""

    def partitioner(self, hooks: Hooks) -> Any:
        return None

    def lower(self, program: Programs, hooks: Hooks) -> EdgeProgramManager:
        partitioners = [self.partitioner(hooks)]
        if self.profile.cpu:
            rest = replace(hooks, keeps_on_cpu=hooks.only_copies)
            partitioners.append(backends.for_profile(self.profile.cpu).partitioner(rest))
        return to_edge_transform_and_lower(
            program,
            transform_passes=ExportedProgramPassManager([hooks.edge_pass()()]),
            partitioner=[_Hooked(x, hooks) for x in partitioners if x] or None,
            compile_config=EdgeCompileConfig(_check_ir_validity=False),
            **hooks.options,
        )

    def compile_options(self, settings: CompilerSettings | None, folder: Path) -> dict[str, str]:
        """Gives the delegates' compile specs that only the serialize stage knows. Files they name go into `folder`."""
        return {}

    @staticmethod
    def compile(graph: bytes, options: dict[str, str], folder: Path) -> Compiled:
        """Compiles a TOSA graph from nothing but what ships: the compile specs and the files in `folder`."""
        return Compiled(graph)

    def compile_partition(self, partition: Partition) -> Compiled:
        """A backend overrides this to run passes on the TOSA graph, and to check its compiler."""
        return self.compile(partition.graph, partition.options, partition.folder)


class SourceBackend(Backend, ABC):
    """Compiles the lowered program to C, in place of a .pte."""

    @abstractmethod
    def generate(self, job: Generate, out: Path) -> ProgramFacts:
        """Writes the files that ship into `jobs.SOURCES`, and their build for the host to `jobs.HOST_LIBRARY`."""

    @abstractmethod
    def emulate(self, job: Emulate) -> EmulationFacts: ...


class _Hooked(Partitioner):  # type: ignore[misc]
    def __init__(self, inner: Any, hooks: Hooks) -> None:
        super().__init__()
        self.inner, self.hooks = inner, hooks

    def partition(self, exported_program: ExportedProgram) -> Any:
        result = self.inner.partition(exported_program)
        self.hooks.partitioned(result.tagged_exported_program.graph_module)
        return result

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> Any:
        return self.inner.transform_for_pre_decomposition(exported_program)

    def ops_to_not_decompose(self, program: ExportedProgram) -> Any:
        """What stays on the CPU has to be decomposed, into operators that have portable kernels."""
        operators, keeps_whole = self.inner.ops_to_not_decompose(program)
        return operators, keeps_whole and (lambda node: not self.hooks.keeps_on_cpu(node) and keeps_whole(node))
