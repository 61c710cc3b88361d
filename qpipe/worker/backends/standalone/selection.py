"""Lists the stages that may compute each call."""

from collections import Counter
from collections.abc import Sequence

from qpipe.worker.backends.standalone import expressions, fusion, operators
from qpipe.worker.backends.standalone.expressions import Anchor, Elementwise
from qpipe.worker.backends.standalone.kernels import windows
from qpipe.worker.backends.standalone.kernels.custom import CustomStage, NmsStage, TopIndicesStage
from qpipe.worker.backends.standalone.kernels.loops import LoopStage
from qpipe.worker.backends.standalone.kernels.npu import NpuStage
from qpipe.worker.backends.standalone.kernels.spectrogram import SpectrogramStage
from qpipe.worker.backends.standalone.kernels.stage import CoreModel, KernelStage
from qpipe.worker.backends.standalone.schedule import Call
from qpipe.worker.backends.standalone.views import View

_INSTRUCTION_BYTES = 4
_CUSTOM: dict[str, type[CustomStage]] = {
    "nms": NmsStage,
    "spectrogram": SpectrogramStage,
    "top_indices": TopIndicesStage,
}


def candidates(methods: Sequence[Sequence[Call]], core: CoreModel, *, for_flash: bool) -> list[list[list[KernelStage]]]:
    """The general kernel is a candidate only if no other's preconditions hold, or if it takes the least flash."""
    users = Counter(_weights(call) for calls in methods for call in calls)

    def of(call: Call) -> list[KernelStage]:
        if isinstance(call.value, Anchor) and call.value.op == fusion.NPU:
            return [NpuStage(call, core)]
        if isinstance(call.value, Anchor) and call.value.op == operators.CUSTOM:
            return [_CUSTOM[operators.custom_name(call.value.operator)](call, core)]
        general, special = LoopStage(call, core), windows.stages(call, core, shares_weights=users[_weights(call)] > 1)
        return [min([general, *special], key=_flash)] if special and for_flash else special or [general]

    return [list(map(of, calls)) for calls in methods]


def _weights(call: Call) -> bytes:
    """Gives the second operand of a call's product, if that is a constant."""
    anchor = expressions.anchor_of(call.value)
    operands = anchor.term.operands if anchor and isinstance(anchor.term, Elementwise) else anchor and anchor.operands
    weights = operands[1] if operands and len(operands) > 1 else None
    return weights.buffer.values.tobytes() if isinstance(weights, View) and weights.buffer.values is not None else b""


def _flash(stage: KernelStage) -> int:
    """Estimates the bytes of a stage's constants and of its assembly, which has an instruction on each line."""
    use = stage.write("kernel", by_rows=False)
    instructions = sum(routine.count('\\n"') for routine in use.kernel.routines)
    return sum(buffer.bytes for buffer, _ in use.pointers if buffer.is_constant) + _INSTRUCTION_BYTES * instructions
