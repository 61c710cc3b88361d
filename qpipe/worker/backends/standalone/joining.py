"""Joins the instructions of a lowered method into one TOSA graph."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from qpipe.errors import StageError
from qpipe.facts import Origin
from qpipe.facts.model import LowerFacts, Placement
from qpipe.facts.operators import plain_name
from qpipe.facts.program import Instruction, Method, ProgramFacts, Tensor
from qpipe.worker.backends.standalone import fusion, portable
from qpipe.worker.backends.standalone.fusion import NPU
from qpipe.worker.backends.standalone.kernels.anchors import ANCHORS
from qpipe.worker.backends.standalone.kernels.elementwise import ELEMENTWISE
from qpipe.worker.backends.standalone.kernels.writer import C_TYPES
from qpipe.worker.backends.standalone.operators import CUSTOM
from qpipe.worker.backends.standalone.portable import Inexpressible, PortableBuilder, TypedTensor
from qpipe.worker.backends.tosa.graph import CONSTANTS, SHAPE, Array, Block, Graph, Operator, TosaTensor
from qpipe.worker.pte import contents, kernels, support
from qpipe.worker.pte.file import Pte
from qpipe.worker.pte.support import DriverJob

COMPILED = {*CONSTANTS, *fusion.VIEWS, *fusion.PIECEWISE, "TILE", *ELEMENTWISE, *ANCHORS, CUSTOM}


@dataclass(frozen=True)
class MethodGraph:
    lowered: Method
    block: Block
    """Its inputs and its outputs both end with the method's state, in the order of `lowered.state`."""
    initial: dict[str, Array]
    """These inputs are state that starts with these values."""
    origins: dict[str, Origin]
    """The keys are the names of tensors."""
    conversions: dict[str, str]
    """These tensors are part of a `quantize` or a `dequantize`."""
    requested: set[Origin]
    """The spec asks for these in float, or on the CPU."""
    on_npu: dict[str, "NpuPartition"] = dataclasses.field(default_factory=dict)
    """The keys are the first outputs of the graph's NPU operators."""

    @property
    def reference(self) -> Block:
        """Gives a graph of TOSA alone, in which the results of the NPU are further inputs."""
        calls = [x for x in self.block.operators if x.op == NPU]
        inputs = *self.block.inputs, *(name for call in calls for name in call.outputs)
        return dataclasses.replace(
            self.block, inputs=inputs, operators=tuple(x for x in self.block.operators if x.op != NPU)
        )


@dataclass(frozen=True)
class NpuPartition:
    call: Instruction
    """This is its instruction in the .pte."""
    origins: list[Origin]


def join(pte: Pte, lowered: LowerFacts, program: ProgramFacts | None = None) -> list[MethodGraph]:
    """`program` describes the .pte, if its compiler knew more than its bytes say."""
    program = program or contents.describe(pte)
    graphs = iter(support.for_delegate(x.id).driver_job(x) or Graph.read(x.blob) for x in pte.payloads())
    return [_Joiner(pte, method, [next(graphs) for _ in method.delegates], lowered).run() for method in program.methods]


class _Joiner:
    def __init__(self, pte: Pte, method: Method, delegates: list[Graph | DriverJob], lowered: LowerFacts) -> None:
        self.method, self.delegates, self.lowered = method, delegates, lowered
        self.reader = contents.MethodReader(pte, pte.plan(method.name), method.delegates)
        self.build = PortableBuilder(Block("main", (), (), (), {}), "")
        self.names: dict[int, str] = {}
        """This has the latest value of each tensor of the .pte."""
        self.origins: dict[str, Origin] = {}
        self.conversions: dict[str, str] = {}
        self.requested: set[Origin] = set()
        self.on_npu: dict[str, NpuPartition] = {}

    def run(self) -> MethodGraph:
        method, build = self.method, self.build
        inputs = tuple(map(self._input, (*method.inputs, *method.state)))
        for instruction in method.instructions:
            placement = self.lowered.placement(instruction) or Placement(origins=[])
            self.requested |= {x for x in placement.origins if placement.requested or x.node in placement.kept}
            build.stem = f"t{instruction.index}"
            try:
                self._instruction(instruction, placement)
            except Inexpressible as error:
                raise _refusal(error, next(iter(placement.origins), None)) from None
        build.stem = "output"
        outputs = [build.identity(self._read(tensor).name) for tensor in method.outputs]
        outputs += [self.names[tensor.id] for tensor in method.state]
        whole = Block("main", inputs, (), tuple(build.operators), build.tensors)
        block = dataclasses.replace(whole.giving([*outputs, *inputs]), outputs=tuple(outputs))
        origins = _completed(block, self.origins)
        for operator in block.operators:
            _require_kernel(block, operator, origins.get(operator.output))
        state = zip(method.state, inputs[len(method.inputs) :], strict=True)
        initial = {name: self.reader.array(tensor) for tensor, name in state if tensor.has_data}
        return MethodGraph(method, block, initial, origins, self.conversions, self.requested, self.on_npu)

    def _input(self, tensor: Tensor) -> str:
        try:
            dtype = portable.tosa_type(tensor.dtype)
        except Inexpressible as error:
            raise _refusal(error, None) from None
        self.names[tensor.id] = name = f"input_{tensor.id}"
        self.build.tensors[name] = TosaTensor(name, tuple(tensor.shape), dtype)
        return name

    def _read(self, tensor: Tensor) -> TypedTensor:
        if tensor.base not in self.names:
            values = self.reader.array(tensor)
            self.names[tensor.base] = self.build.constant(values, portable.tosa_type(tensor.dtype))
        return TypedTensor(self.build.shaped(self.names[tensor.base], tensor.shape), tensor.dtype)

    def _argument(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._argument, value))
        return self._read(value) if isinstance(value, Tensor) else value

    def _instruction(self, instruction: Instruction, placement: Placement) -> None:
        known = {origin.node: origin for origin in placement.origins}
        if instruction.delegate is not None:
            origins = {name: known[node] for name, node in placement.tensors.items() if node in known}
            operands = [self._read(tensor).name for tensor in instruction.reads]
            if isinstance(delegate := self.delegates[instruction.delegate], Graph):
                results = self._inline(delegate.main, operands, origins)
            else:
                results = self._npu_call(NpuPartition(instruction, placement.origins), delegate, operands)
        elif arguments := self.reader.arguments(instruction):
            unread = () if instruction.is_in_place else kernels.written(instruction.op)
            given = {key: self._argument(value) for key, value in arguments.items() if key not in unread}
            first = len(self.build.operators)
            results = portable.translate(self.build, instruction, given)
            for operator in self.build.operators[first:]:
                if instruction.converts:
                    self.conversions[operator.output] = "quantize" if instruction.quantizes else "dequantize"
                elif placement.origins:
                    self.origins[operator.output] = placement.origins[0]
        else:
            raise Inexpressible("a branch or a loop" if self.method.branches else plain_name(instruction.op))
        self.names |= {tensor.base: name for tensor, name in zip(instruction.writes, results, strict=True)}

    def _npu_call(self, partition: NpuPartition, job: DriverJob, operands: list[str]) -> list[str]:
        build, tensors = self.build, partition.call.writes
        names = [f"{build.stem}_npu_{at}" for at in range(len(tensors))]
        for name, tensor in zip(names, tensors, strict=True):
            build.tensors[name] = TosaTensor(name, tuple(tensor.shape), portable.tosa_type(tensor.dtype))
        build.operators.append(Operator(NPU, tuple(operands), tuple(names), {"job": job}))
        self.on_npu[names[0]] = partition
        self.origins |= dict.fromkeys(names, partition.origins[-1]) if partition.origins else {}
        return names

    def _inline(self, block: Block, operands: Iterable[str], origins: dict[str, Origin]) -> list[str]:
        """Copies a block under new names, and gives those of its outputs."""
        build, names = self.build, {name: f"{self.build.stem}_{name}" for name in block.tensors}
        names |= {x: build.shaped(y, block.tensors[x].shape) for x, y in zip(block.inputs, operands, strict=True)}
        for operator in block.operators:
            inputs, outputs = (tuple(names[x] for x in side) for side in (operator.inputs, operator.outputs))
            build.operators.append(dataclasses.replace(operator, inputs=inputs, outputs=outputs))
            build.tensors |= {names[x]: dataclasses.replace(block.tensors[x], name=names[x]) for x in operator.outputs}
            self.origins |= {names[x]: origins[x] for x in operator.outputs if x in origins}
        return [names[name] for name in block.outputs]


def _completed(block: Block, known: dict[str, Origin]) -> dict[str, Origin]:
    """Gives an operator without an origin that of its operand, or else that of its reader."""
    origins = {x.output: known[x.output] for x in block.computations if x.output in known}
    for operator in block.computations:
        if origin := next((origins[x] for x in (operator.output, *operator.inputs) if x in origins), None):
            origins[operator.output] = origin
    for operator in reversed(block.computations):
        readers = (x.output for x in block.readers(operator.output))
        if origin := next((origins[x] for x in (operator.output, *readers) if x in origins), None):
            origins[operator.output] = origin
    return origins


def _require_kernel(block: Block, operator: Operator, origin: Origin | None) -> None:
    if operator.op not in (*COMPILED, NPU):
        raise _refusal(Inexpressible(f"TOSA's {operator.op}"), origin)
    if (dtype := block.tensors[operator.output].dtype) not in (*C_TYPES, SHAPE):
        raise _refusal(Inexpressible(f"{dtype} tensors"), origin)
    shifts = block.array(operator.inputs[2]) if operator.op == "RESCALE" else np.ones(1)
    if shifts.min() < 1 or shifts.max() > 63:
        raise _refusal(Inexpressible("scales that are so far apart"), origin)


def _refusal(error: Inexpressible, origin: Origin | None) -> StageError:
    layer = "the model" if not origin else f'{origin.op} in module "{origin.module}"' if origin.module else origin.op
    return StageError(
        f"{layer} needs {error}, which the standalone runtime does not have",
        hint="replace it in the model, end the program before it with model.until, or use `runtime: executorch`",
        call=origin.node if origin else None,
    )
