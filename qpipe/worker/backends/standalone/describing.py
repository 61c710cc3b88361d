"""Describes a compiled method in the terms of a .pte, so that the same checks judge both."""

from collections.abc import Iterator, Sequence

from qpipe.facts import Origin
from qpipe.facts.firmware import CallPart, GeneratedCall
from qpipe.facts.lifetimes import PERSISTENT_ARENA
from qpipe.facts.program import Allocators, Delegate, Instruction, Method, Tensor
from qpipe.worker.backends.standalone import expressions
from qpipe.worker.backends.standalone.chains import Chain
from qpipe.worker.backends.standalone.expressions import Anchor, Elementwise
from qpipe.worker.backends.standalone.joining import MethodGraph
from qpipe.worker.backends.standalone.kernels.writer import KernelUse
from qpipe.worker.backends.standalone.program import CompiledMethod, CompiledProgram, origins
from qpipe.worker.backends.standalone.views import Buffer
from qpipe.worker.backends.tosa.graph import numpy_type

_ONLY_PICK = ("GATHER", "SCATTER", "SELECT")
_NOT_FOR_AN_NPU = ("ARGMAX", "CAST", "EQUAL", "GATHER", "GREATER", "GREATER_EQUAL", "LOGICAL_NOT")
_WITH_TIES = ("ARGMAX", "CEIL", "EQUAL", "FLOOR", "GREATER", "GREATER_EQUAL")


def describe(program: CompiledProgram, method: CompiledMethod) -> Method:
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

    weight_bytes = _first_uses([use for uses in method.uses for use in uses])
    instructions, delegates = list[Instruction](), list[Delegate]()
    for index, (chain, uses) in enumerate(zip(plan.chains, method.uses, strict=True)):
        call = Instruction(
            index=index,
            op="_to_".join(use.kernel.name for use in uses[:: max(len(uses) - 1, 1)]),
            reads=list(map(tensor, chain.reads)),
            writes=list(map(tensor, chain.writes)),
            kernel=_kernel_call(chain, method.graph, weight_bytes),
            method=lowered.name,
        )
        if chain.overlay:
            original = method.graph.on_npu[chain.stages[0].call.tensor].call
            assert original.delegate is not None
            sides = {
                side: list(map(tensor, getattr(chain, side), getattr(original, side))) for side in ("reads", "writes")
            }
            call = call.model_copy(update=sides | {"op": original.op, "delegate": len(delegates)})
            delegates.append(lowered.delegates[original.delegate])
        instructions.append(call)
    inputs = list(map(tensor, scheduled.inputs, [*lowered.inputs, *lowered.state]))
    return Method(
        name=lowered.name,
        inputs=inputs[: len(lowered.inputs)],
        outputs=list(map(tensor, scheduled.outputs, lowered.outputs)),
        state=inputs[len(lowered.inputs) :],
        instructions=instructions,
        delegates=delegates,
        arenas=[0, program.transient_bytes, *filter(None, [program.persistent_bytes])],
        allocators=dict.fromkeys((32, 64), Allocators(method=0, temporary=0, announced=0)),
        branches=False,
    )


def _first_uses(uses: Sequence[KernelUse]) -> Iterator[int]:
    """Counts for each kernel the bytes of the constants that no earlier one has. Equal constants are stored once."""
    seen: set[bytes] = set()
    for use in uses:
        own = {buffer.values.tobytes() for buffer, _ in use.pointers if buffer.values is not None}
        yield sum(map(len, own - seen))
        seen |= own


def _kernel_call(chain: Chain, graph: MethodGraph, weight_bytes: Iterator[int]) -> GeneratedCall:
    calls = [stage.call for stage in chain.stages]
    operations = [x for call in calls for x in call.operations if not chain.overlay]
    floats = [x for x in operations if _has_floats(x) and x.tensor not in graph.conversions]
    rounding = [x for x in floats if x.op not in _ONLY_PICK]
    in_float: dict[Origin, None] = dict.fromkeys(graph.origins[x.tensor] for x in floats if x.tensor in graph.origins)
    layers = (x for x in operations if x.tensor not in graph.conversions and x.op not in _NOT_FOR_AN_NPU)
    computed = dict.fromkeys(graph.origins[x.tensor] for x in layers if x.tensor in graph.origins)
    parts = [
        CallPart(
            origins=origins(call, graph),
            macs=graph.block.macs(graph.block.producers[x.tensor]) if (x := expressions.anchor_of(call.value)) else 0,
            weight_bytes=next(weight_bytes),
            share=cycles / sum(chain.cycles),
        )
        for call, cycles in zip(calls, chain.cycles, strict=True)
    ]
    return GeneratedCall(
        parts=parts,
        in_float=[origin for origin in in_float if origin not in graph.requested],
        on_cpu=[origin for origin in computed if origin not in graph.requested],
        tensor=calls[-1].tensor if calls[-1].completes else None,
        leads=[chain.leads.get(buffer) for buffer in chain.reads],
        is_exact=not rounding,
        has_ties=any(x.op in _WITH_TIES or (x.op, x.dtype) == ("CAST", "int32") for x in rounding[1:]),
    )


def _has_floats(node: Elementwise | Anchor) -> bool:
    operands = [node.term] if isinstance(node, Anchor) and node.term else node.operands
    return any(x.dtype == "fp32" for x in (node, *operands))
