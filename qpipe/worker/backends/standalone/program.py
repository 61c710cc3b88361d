"""Compiles the graphs of a program's methods to calls, and gives every tensor its place in the arena."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from qpipe.facts import Origin, places
from qpipe.facts.lifetimes import aligned
from qpipe.facts.signature import ProgramSignature
from qpipe.spec.target_section import Optimise
from qpipe.worker.backends.standalone import expressions, memory, operators, selection, tradeoffs
from qpipe.worker.backends.standalone.expressions import Anchor
from qpipe.worker.backends.standalone.joining import MethodGraph
from qpipe.worker.backends.standalone.kernels.stage import OVERREAD, CoreModel, KernelStage
from qpipe.worker.backends.standalone.kernels.writer import KernelUse
from qpipe.worker.backends.standalone.memory import CACHE_LINE, MethodPlan
from qpipe.worker.backends.standalone.schedule import Call, Schedule, schedule
from qpipe.worker.backends.standalone.tradeoffs import Tradeoff
from qpipe.worker.backends.standalone.views import Buffer
from qpipe.worker.backends.tosa.graph import Array

_PACKING_LOSS = 1.15
"""An arena is seldom larger than its peak by more than this factor."""
_BETWEEN_TYPES = ("CAST", "CLAMP", "RESCALE")


@dataclass(frozen=True)
class Tuning:
    core: CoreModel
    optimise: Optimise = "performance"
    arena_bytes: int | None = None
    """The program is the fastest whose arena has at most this size or, if there is none, the one with the smallest."""
    separates_weights: bool = False


@dataclass(frozen=True)
class CompiledMethod:
    graph: MethodGraph
    scheduled: Schedule
    plan: MethodPlan
    uses: list[list[KernelUse]]
    """There is one for each stage of each of the plan's chains."""
    slots: dict[Buffer, int]
    """These buffers lie at these offsets in the persistent part of the arena."""


@dataclass(frozen=True)
class CompiledProgram:
    methods: list[CompiledMethod]
    transient_bytes: int
    persistent_bytes: int
    """This part of the arena follows the other."""
    isa: str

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


def compile_program(graphs: Sequence[MethodGraph], signature: ProgramSignature, tuning: Tuning) -> CompiledProgram:
    schedules, size = [schedule(graph.block, len(graph.lowered.state)) for graph in graphs], 0
    slots: dict[tuple[int | None, int], int] = {}
    holders: list[dict[Buffer, int]] = []
    for graph, scheduled in zip(graphs, schedules, strict=True):
        tensors, first_state = [*graph.lowered.inputs, *graph.lowered.state], len(graph.lowered.inputs)
        holders.append({})
        for at in (*range(first_state, len(tensors)), *_fed(graph, signature)):
            # Methods share a buffer by giving it one place in the .pte.
            if (place := (tensors[at].arena, tensors[at].offset)) not in slots:
                slots[place], size = size, size + aligned(scheduled.inputs[at].bytes)
            holders[-1][scheduled.inputs[at]] = slots[place]
    methods, slack = [], 0
    candidates = selection.candidates([x.calls for x in schedules], tuning.core, for_flash=tuning.optimise == "flash")
    for graph, scheduled, stages, own in zip(graphs, schedules, candidates, holders, strict=True):
        planner = functools.partial(memory.plan, scheduled, len(graph.lowered.state), _fed(graph, signature))
        plan = _chosen(planner, scheduled, stages, tuning, size)
        uses = [
            [x.write(_kernel_name(x.call, graph), by_rows=bool(chain.clocks)) for x in chain.stages]
            for chain in plan.chains
        ]
        if tuning.separates_weights:
            uses = [[use.with_learned_as_weights() for use in own] for own in uses]
        methods.append(CompiledMethod(graph, scheduled, plan, uses, {x: own[y] for x, y in plan.persistent.items()}))
        slack = max(slack, _slack(plan))
    transient = aligned(max(1, max(method.plan.size for method in methods) + slack), CACHE_LINE)
    return CompiledProgram(methods, transient, size and aligned(size + slack, CACHE_LINE), tuning.core.isa)


def _fed(graph: MethodGraph, signature: ProgramSignature) -> list[int]:
    own = places(signature.inputs, graph.lowered.name)
    return [own.index(place) for place in signature.feeds.values() if place in own]


def _slack(plan: MethodPlan) -> int:
    return OVERREAD * any(stage.overreads for chain in plan.chains for stage in chain.stages)


def _chosen(
    planner: Callable[[Tradeoff], MethodPlan],
    scheduled: Schedule,
    stages: list[list[KernelStage]],
    tuning: Tuning,
    persistent: int,
) -> MethodPlan:
    limit = 0 if tuning.optimise == "size" else tuning.arena_bytes
    front = tradeoffs.front(scheduled, stages, spends_time=limit is not None)
    if limit is None:
        return planner(front[0 if tuning.optimise == "flash" else -1])  # fusing costs little time, but some code
    plans = []
    for tradeoff in (x for x in front if x.peak_bytes <= max(limit, front[-1].peak_bytes * _PACKING_LOSS)):
        plans.append(plan := planner(tradeoff))
        if sum(aligned(part + _slack(plan), CACHE_LINE) for part in (persistent, plan.size) if part) <= limit:
            return plan
    return min(plans, key=lambda plan: plan.size)


def origins(call: Call, graph: MethodGraph) -> list[Origin]:
    """Lists the calls of the model that a kernel computes, with the main one first."""
    if call.tensor in graph.on_npu and isinstance(call.value, Anchor):
        return graph.on_npu[call.tensor].origins
    anchor = expressions.anchor_of(call.value)
    tensors = [*([anchor.tensor] if anchor else []), *(node.tensor for node in call.operations), call.tensor]
    return list(dict.fromkeys(graph.origins[name] for name in tensors if name in graph.origins))


def _kernel_name(call: Call, graph: MethodGraph) -> str:
    if anchor := expressions.anchor_of(call.value):
        if anchor.op == operators.CUSTOM:
            return operators.custom_name(anchor.operator)
        is_linear = anchor.op == "CONV2D" and graph.block.tensors[anchor.operator.inputs[1]].shape[1:3] == (1, 1)
        return "fully_connected" if is_linear else anchor.op.lower()
    names = list(dict.fromkeys(graph.conversions.get(node.tensor, node.op) for node in call.operations))
    main = [name for name in names if name not in _BETWEEN_TYPES] or names[-1:] or ["copy" if call.reads else "fill"]
    return "_".join(main[:2]).lower()
