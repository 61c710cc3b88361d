from collections.abc import Iterator

from qpipe import targets
from qpipe.checks._base import Check, Evidence, Finding, Skip
from qpipe.facts.program import Instruction, Method, ProgramFacts, Tensor


class Layout(Check):
    """Each kernel gets its tensors in the memory order that its C code assumes, and views agree with their sources.

    PyTorch follows strides, so the kernels' Python references are right in any memory order (dim order). CMSIS-NN and
    the Arm delegates walk raw memory: convolutions and pooling assume channels-last, elementwise kernels assume that
    all their operands are in one order, and the rest assume contiguous tensors. A view shares its bytes with its
    source, so a change of order between the two means that a copy is missing.

    qpipe's Cortex-M backend inserts the transposes itself. If the .pte came from another tool, build it again with the
    same layout setting for both the quantizer and the pass manager.
    """

    name = "layout"

    def run(self, evidence: Evidence) -> Iterator[Finding]:
        for method in evidence[ProgramFacts].methods:
            tensors = {x.id: x for call in method.instructions for x in (*call.reads, *call.writes)}
            tensors |= {x.id: x for x in (*method.inputs, *method.outputs, *method.state)}
            for call in method.instructions:
                used = [*call.reads, *(method.outputs if call is method.instructions[-1] else ())]
                views = [(tensors[x.view_of], x) for x in used if x.view_of in tensors]
                views += [(call.reads[0], call.writes[0])] if call.name == "et_view" and call.reads else []
                for problem in (*_kernel(call), *_delegate(call, method), *_views(views)):
                    yield Finding(
                        message=f"{call.name} {problem}",
                        why="on the device its elements come out shuffled, or the kernel refuses them",
                        hint="keep the operator in float with an override, or build it with qpipe",
                        origin=evidence.origin(call),
                        method=method.name,
                    )
        calls = evidence[ProgramFacts].instructions()
        if unknown := [call.op for call in calls if _assumes_an_order(call) and not call.tensors]:
            raise Skip(f"qpipe does not know this signature of {unknown[0]}")


def _described(tensor: Tensor) -> str:
    return f"{tensor} in dim order {tensor.dim_order}"


def _views(views: list[tuple[Tensor, Tensor]]) -> Iterator[str]:
    for base, view in views:
        same = base.shape == view.shape and base.is_stored_as(view.dim_order)
        if not same and not (base.is_contiguous and view.is_contiguous):
            yield f"uses {_described(view)} as a view of {_described(base)}"


def _assumes_an_order(call: Instruction) -> bool:
    return call.dim_orders is not None or (call.converts and call.name.endswith("_per_tensor"))


def _kernel(call: Instruction) -> Iterator[str]:
    if call.tensors and _assumes_an_order(call):
        for key, order in (call.dim_orders or dict.fromkeys(call.tensors, call.tensors["out"].dim_order)).items():
            if not call.tensors[key].is_stored_as(order):
                yield f"gets {key} as {_described(call.tensors[key])}, and assumes {order}"


def _delegate(call: Instruction, method: Method) -> Iterator[str]:
    if call.delegate is None or targets.delegate_kind(call.op).follows_dim_order:
        return
    delegate = method.delegates[call.delegate]
    slots = (*(delegate.inputs or ()), *(delegate.outputs or ()))
    for tensor, slot in zip((*call.reads, *call.writes), slots, strict=False):
        stored, logical, declared = (
            [size for size in shape if size != 1]
            for shape in ([tensor.shape[axis] for axis in tensor.dim_order], tensor.shape, slot.shape)
        )
        if stored != declared == logical:
            yield f"gets {_described(tensor)}, and its blob assumes contiguous memory"
