"""Does each kernel find its data in the order that it assumes?"""

from collections.abc import Iterator

from qpipe import targets
from qpipe.checks._base import Check, Evidence, Finding, Skip
from qpipe.facts.program import Instruction, Method, ProgramFacts, Tensor
from qpipe.targets.cortex_m import CMSIS_NN

_CHANNELS_LAST = [0, 2, 3, 1]
_SAME_ORDER = ("quantized_add", "quantized_mul", "quantized_div", "quantized_activation", "minimum", "maximum")


class Layout(Check):
    """Each kernel gets the dim order that its C code assumes, and views that alias agree.

    PyTorch follows strides, so the Python references are right in any memory order. CMSIS-NN and the Arm delegates
    walk raw memory: convolutions and pooling assume channels-last, elementwise kernels assume that all their
    operands are in one order, and the rest assume contiguous tensors. A view shares its bytes with its source, so a
    change of order between the two is a copy that has gone missing.

    qpipe's Cortex-M backend inserts the transposes itself. For a file from elsewhere, build it again with one layout
    setting for both the quantizer and the pass manager.
    """

    name = "layout"

    def run(self, evidence: Evidence) -> Iterator[Finding]:
        for method in evidence[ProgramFacts].methods:
            tensors = {x.id: x for step in method.instructions for x in (*step.reads, *step.writes)}
            tensors |= {x.id: x for x in (*method.inputs, *method.outputs, *method.state)}
            for step in method.instructions:
                used = [*step.reads, *(method.outputs if step is method.instructions[-1] else ())]
                views = [(tensors[x.view_of], x) for x in used if x.view_of in tensors]
                views += [(step.reads[0], step.writes[0])] if step.name == "et_view" and step.reads else []
                for problem in (*_kernel(step), *_delegate(step, method), *_views(views)):
                    yield Finding(
                        message=f"{step.name} {problem}",
                        why="on the device its elements come out shuffled, or the kernel refuses them",
                        hint="keep the operator in float with an override, or build it with qpipe",
                        origin=evidence.origin(step),
                        method=method.name,
                    )
        steps = evidence[ProgramFacts].instructions()
        if unknown := [step.op for step in steps if _assumes_an_order(step) and not step.tensors]:
            raise Skip(f"qpipe does not know this signature of {unknown[0]}")


def _described(tensor: Tensor) -> str:
    return f"{tensor} in dim order {tensor.dim_order}"


def _views(views: list[tuple[Tensor, Tensor]]) -> Iterator[str]:
    for base, view in views:
        same = base.shape == view.shape and base.is_stored_as(view.dim_order)
        if not same and not (base.is_contiguous and view.is_contiguous):
            yield f"uses {_described(view)} as a view of {_described(base)}"


def _converts_whole(step: Instruction) -> bool:
    return step.converts and step.name.endswith("_per_tensor")


def _assumes_an_order(step: Instruction) -> bool:
    return CMSIS_NN.has(step.op) or _converts_whole(step)


def _kernel(step: Instruction) -> Iterator[str]:
    if not step.tensors or not _assumes_an_order(step):
        return
    name, out = step.name, step.tensors["out"]
    data = {key: x for key, x in step.tensors.items() if not key.endswith("scratch") and key != "lut"}
    orders = {key: list(range(len(x.shape))) for key, x in data.items()}
    if name.endswith(("conv2d", "pool2d")):
        orders |= {"input": _CHANNELS_LAST, "out": _CHANNELS_LAST}
    elif name == "pad":
        # The C code takes any tensor that could be channels-last to be so, and pads it as such.
        if data["input"].is_stored_as(_CHANNELS_LAST):
            orders = dict.fromkeys(data, _CHANNELS_LAST)
    elif name in _SAME_ORDER or _converts_whole(step):
        if all(x.shape == out.shape for x in data.values()):
            orders = dict.fromkeys(data, out.dim_order)
        elif name.startswith("quantized_"):
            orders = dict.fromkeys(data, _CHANNELS_LAST)  # the one broadcast that they have is by channel
    for key, tensor in data.items():
        if not tensor.is_stored_as(orders[key]):
            yield f"gets {key} as {_described(tensor)}, and assumes {orders[key]}"


def _delegate(step: Instruction, method: Method) -> Iterator[str]:
    if step.delegate is None or targets.delegate_kind(step.op).follows_dim_order:
        return
    delegate = method.delegates[step.delegate]
    for tensor, slot in zip(
        (*step.reads, *step.writes), (*(delegate.inputs or ()), *(delegate.outputs or ())), strict=False
    ):
        stored, logical, declared = (
            [size for size in shape if size != 1]
            for shape in ([tensor.shape[axis] for axis in tensor.dim_order], tensor.shape, slot.shape)
        )
        if stored != declared == logical:
            yield f"gets {_described(tensor)}, and its blob assumes contiguous memory"
