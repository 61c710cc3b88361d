"""The second arena, which holds all that has to outlast a call: mutable buffers, and inputs that outputs feed.

Every method is given the same two arenas. The first then holds nothing between calls, so each method has all of it.
"""

from executorch.exir import schema

from qpipe.facts import places
from qpipe.facts.lifetimes import LASTING_ARENA, aligned
from qpipe.facts.signature import Signature
from qpipe.worker.pte import contents
from qpipe.worker.pte.file import Pte


def arranged(pte: Pte, signature: Signature) -> Pte:
    """With the fed inputs there, and `forward` first, since ExecuTorch's own runners call the first method."""
    order = {name: index for index, name in enumerate(signature.methods)}
    pte.program.execution_plan.sort(key=lambda plan: order.get(plan.name, len(order)))
    plans, facts = pte.program.execution_plan[: len(order)], contents.describe(pte)
    size = sum(facts.arenas[LASTING_ARENA - 1 :])
    for plan, method in zip(plans, facts.methods, strict=True):
        used = [*method.inputs, *method.outputs, *(x for step in method.instructions for x in step.reads)]
        for tensor, position in zip(method.inputs, places(signature.inputs, method.name), strict=True):
            if position in signature.feeds.values():
                for view in {x.id for x in used if x.base == tensor.id}:
                    plan.values[view].val.allocation_info = schema.AllocationDetails(LASTING_ARENA, size, 0)
                size += aligned(tensor.bytes)
    for plan in plans if size else ():
        plan.non_const_buffer_sizes = [0, sum(plan.non_const_buffer_sizes[1:LASTING_ARENA]), size]
    return pte
