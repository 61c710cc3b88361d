"""Compiles the graphs of a program's methods to calls, and gives every tensor its place in the arena."""

from collections.abc import Sequence
from dataclasses import dataclass

from qpipe.facts import Origin, places
from qpipe.facts.firmware import GeneratedCall
from qpipe.facts.lifetimes import PERSISTENT_ARENA, aligned
from qpipe.facts.program import Allocators, Instruction, Method, Tensor
from qpipe.facts.signature import ProgramSignature
from qpipe.worker.backends.standalone import expressions, memory
from qpipe.worker.backends.standalone.expressions import Anchor, Elementwise
from qpipe.worker.backends.standalone.joining import MethodGraph
from qpipe.worker.backends.standalone.kernels import loops
from qpipe.worker.backends.standalone.kernels.writer import KernelUse
from qpipe.worker.backends.standalone.schedule import Call, Schedule, schedule
from qpipe.worker.backends.standalone.views import Buffer
from qpipe.worker.backends.tosa.graph import Array, numpy_type

_CACHE_LINE = 32
"""The arena is whole cache lines, which are also the units that a memory protection unit guards."""
_ONLY_PICK = ("GATHER", "SCATTER", "SELECT")
_WITH_TIES = ("ARGMAX", "CEIL", "EQUAL", "FLOOR", "GREATER", "GREATER_EQUAL")
_BETWEEN_TYPES = ("CAST", "CLAMP", "RESCALE")


@dataclass(frozen=True)
class CompiledMethod:
    graph: MethodGraph
    scheduled: Schedule
    plan: memory.MethodPlan
    uses: list[KernelUse]
    """There is one for each of the plan's calls."""
    slots: dict[Buffer, int]
    """These buffers lie at these offsets in the persistent part of the arena."""


@dataclass(frozen=True)
class CompiledProgram:
    methods: list[CompiledMethod]
    transient_bytes: int
    persistent_bytes: int
    """This part of the arena follows the other."""

    def offset(self, method: CompiledMethod, buffer: Buffer) -> int:
        return self.transient_bytes + method.slots[buffer] if buffer in method.slots else method.plan.offsets[buffer]

    @property
    def initial(self) -> dict[int, Array]:
        """Gives the first value of the state, by its offset in the arena."""
        return {
            self.offset(method, buffer): method.graph.initial[buffer.name]
            for method in self.methods
            for buffer in method.scheduled.inputs
            if buffer.name in method.graph.initial
        }

    def describe(self, method: CompiledMethod) -> Method:
        """Describes a method in the terms of a .pte, so that the same checks judge both."""
        lowered, scheduled, plan = method.graph.lowered, method.scheduled, method.plan
        ids = {buffer: id for id, buffer in enumerate([*plan.offsets, *plan.persistent])}

        def tensor(buffer: Buffer, like: Tensor | None = None) -> Tensor:
            shape = like.shape if like else list(buffer.shape)
            return Tensor(
                id=ids[plan.persistent.get(buffer, buffer)],
                dtype=like.dtype if like else numpy_type(buffer.dtype).name,
                shape=shape,
                dim_order=list(range(len(shape))),
                arena=PERSISTENT_ARENA if buffer in method.slots else 1,
                offset=(method.slots if buffer in method.slots else plan.offsets)[buffer],
                has_data=bool(like and like in lowered.state and like.has_data),
            )

        weight_bytes = _first_uses(method.uses)
        instructions = [
            Instruction(
                index=index,
                op=use.kernel.name,
                reads=list(map(tensor, call.reads)),
                writes=[tensor(call.destination.buffer)],
                kernel=_kernel_call(call, method.graph, weight_bytes[index]),
                method=lowered.name,
            )
            for index, (call, use) in enumerate(zip(plan.calls, method.uses, strict=True))
        ]
        inputs = list(map(tensor, scheduled.inputs, [*lowered.inputs, *lowered.state]))
        return Method(
            name=lowered.name,
            inputs=inputs[: len(lowered.inputs)],
            outputs=list(map(tensor, scheduled.outputs, lowered.outputs)),
            state=inputs[len(lowered.inputs) :],
            instructions=instructions,
            delegates=[],
            arenas=[0, self.transient_bytes, *filter(None, [self.persistent_bytes])],
            allocators=dict.fromkeys((32, 64), Allocators(method=0, temporary=0, announced=0)),
            branches=False,
        )


def compile_program(graphs: Sequence[MethodGraph], signature: ProgramSignature) -> CompiledProgram:
    methods, size = [], 0
    slots: dict[tuple[int | None, int], int] = {}
    for graph in graphs:
        lowered, scheduled = graph.lowered, schedule(graph.block)
        own = places(signature.inputs, lowered.name)
        fed = [own.index(place) for place in signature.feeds.values() if place in own]
        plan, offsets = memory.plan(scheduled, len(lowered.state), fed), {}
        tensors = dict(zip(scheduled.inputs, [*lowered.inputs, *lowered.state], strict=True))
        for buffer, holder in plan.persistent.items():
            # Methods share a buffer by giving it one place in the .pte.
            if (place := (tensors[holder].arena, tensors[holder].offset)) not in slots:
                slots[place], size = size, size + aligned(buffer.bytes)
            offsets[buffer] = slots[place]
        uses = [loops.write(call, _kernel_name(call, graph)) for call in plan.calls]
        methods.append(CompiledMethod(graph, scheduled, plan, uses, offsets))
    whole = aligned(max(1, size + max(method.plan.size for method in methods)), _CACHE_LINE)
    return CompiledProgram(methods, whole - size, size)


def origins(call: Call, graph: MethodGraph) -> list[Origin]:
    """Lists the calls of the model that a kernel computes, with the main one first."""
    anchor = expressions.anchor_of(call.value)
    tensors = [*([anchor.tensor] if anchor else []), *(node.tensor for node in call.operations), call.tensor]
    return list(dict.fromkeys(graph.origins[name] for name in tensors if name in graph.origins))


def _kernel_name(call: Call, graph: MethodGraph) -> str:
    if anchor := expressions.anchor_of(call.value):
        return "fully_connected" if anchor.op == "CONV2D" and anchor.term else anchor.op.lower()
    names = list(dict.fromkeys(graph.conversions.get(node.tensor, node.op) for node in call.operations))
    main = [name for name in names if name not in _BETWEEN_TYPES] or names[-1:] or ["copy" if call.reads else "fill"]
    return "_".join(main[:2]).lower()


def _first_uses(uses: list[KernelUse]) -> list[int]:
    """Counts for each call the bytes of the constants that no earlier one has. Equal constants are stored once."""
    seen: set[bytes] = set()
    counts = []
    for use in uses:
        own = {buffer.values.tobytes() for buffer, _ in use.pointers if buffer.values is not None}
        counts.append(sum(map(len, own - seen)))
        seen |= own
    return counts


def _kernel_call(call: Call, graph: MethodGraph, weight_bytes: int) -> GeneratedCall:
    floats = [x for x in call.operations if _has_floats(x) and x.tensor not in graph.conversions]
    rounding = [x for x in floats if x.op not in _ONLY_PICK]
    in_float = dict.fromkeys(graph.origins[x.tensor] for x in floats if x.tensor in graph.origins)
    anchor = expressions.anchor_of(call.value)
    return GeneratedCall(
        origins=origins(call, graph),
        in_float=[origin for origin in in_float if origin not in graph.requested],
        tensor=call.tensor if call.completes else None,
        overwrites=any(map(call.may_overwrite, call.reads)),
        is_exact=not rounding,
        has_ties=any(x.op in _WITH_TIES or (x.op, x.dtype) == ("CAST", "int32") for x in rounding[1:]),
        macs=graph.block.macs(anchor.operator) if anchor else 0,
        weight_bytes=weight_bytes,
    )


def _has_floats(node: Elementwise | Anchor) -> bool:
    operands = [node.term] if isinstance(node, Anchor) and node.term else node.operands
    return any(x.dtype == "fp32" for x in (node, *operands))
