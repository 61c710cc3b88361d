"""Lays out the second arena, which holds all that outlasts a call: mutable buffers, and inputs that outputs feed.

Every method is given the same two arenas. The first then holds nothing between calls, so each method has all of it.
"""

import dataclasses
from typing import Any

from executorch.exir import schema

from qpipe.facts import places
from qpipe.facts.lifetimes import PERSISTENT_ARENA, aligned
from qpipe.facts.program import Tensor
from qpipe.facts.signature import ProgramSignature
from qpipe.worker.pte import contents
from qpipe.worker.pte.file import Pte


def arranged(pte: Pte, signature: ProgramSignature) -> Pte:
    """Moves the fed inputs there, and puts `forward` first, since ExecuTorch's own runners call the first method."""
    order = {name: index for index, name in enumerate(signature.methods)}
    pte.program.execution_plan.sort(key=lambda plan: order.get(plan.name, len(order)))
    plans, facts = pte.program.execution_plan[: len(order)], contents.describe(pte)
    size = sum(facts.arenas[PERSISTENT_ARENA - 1 :])
    for plan, method in zip(plans, facts.methods, strict=True):
        used = [*method.inputs, *method.outputs, *(x for instruction in method.instructions for x in instruction.reads)]
        for tensor, position in zip(method.inputs, places(signature.inputs, method.name), strict=True):
            if position in signature.feeds.values():
                for view in {x.id for x in used if x.base == tensor.id}:
                    plan.values[view].val.allocation_info = schema.AllocationDetails(PERSISTENT_ARENA, size, 0)
                size += aligned(tensor.bytes)
                for output in {x.id: x for x in method.outputs if x.base == tensor.id}.values():
                    _copy_out(plan, output)
    for plan in plans if size else ():
        plan.non_const_buffer_sizes = [0, sum(plan.non_const_buffer_sizes[1:PERSISTENT_ARENA]), size]
    return pte


def _copy_out(plan: Any, output: Tensor) -> None:
    """Gives an output that is a fed input memory of its own, or feeding that input would change it."""
    sizes, copy = plan.non_const_buffer_sizes, len(plan.values)
    place = schema.AllocationDetails(1, sizes[1], 0)
    sizes[1] += aligned(output.bytes)
    own = dataclasses.replace(plan.values[output.id].val, allocation_info=place)
    plan.values += [schema.EValue(own), schema.EValue(schema.Bool(False))]
    if (operator := schema.Operator("aten::copy_", "")) not in plan.operators:
        plan.operators.append(operator)
    call = schema.KernelCall(plan.operators.index(operator), [copy, output.id, copy + 1, copy])
    plan.chains[-1].instructions.append(schema.Instruction(call))
    plan.outputs = plan.chains[-1].outputs = [copy if index == output.id else index for index in plan.outputs]
