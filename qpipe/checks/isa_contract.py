from collections.abc import Iterator

from qpipe import targets
from qpipe.checks._base import Check, Evidence, Finding, Skip
from qpipe.facts.numerics import MeasureFacts
from qpipe.facts.program import Delegate, KernelFault, ProgramFacts

_MVE_QUANTIZE_LIMIT = 32767
_AVOID = "change the operator, or keep it in float with an override"


class IsaContract(Check):
    """Kernel arguments, scratch sizes and the NPU configuration suit the declared core.

    CMSIS-NN has three implementations of most kernels, for MVE, DSP and scalar cores, and they want different
    arguments. The kernels' Python references accept all of them, so no run on the host shows these faults:

    - Linear on MVE reads its bias from `kernel_sum`; elsewhere it reads `bias`, and silently ignores `kernel_sum`.
    - Scratch buffers differ in size, and the runtime does not check them by default.
    - Some calls are silently wrong, or write past their buffers: convolutions over tens of thousands of positions or
      with more padding than their windows, strided ones over a single row on MVE, grouped ones without a bias,
      transposes of very wide matrices, a softmax of 512 elements or more, and a `minimum` or `maximum` with one value
      for each channel.
    - On MVE, quantizing wraps around for values beyond 32,767 quantization steps.
    - The C kernels refuse types, shapes, shifts and options that the references accept.
    - An Ethos-U runs only a command stream for its own product and number of MACs.

    `fixes: auto` rewrites those calls. Build for the core that the firmware is compiled for. The header from `outputs:
    [c-array]` enforces that.
    """

    name = "isa-contract"

    def run(self, evidence: Evidence) -> Iterator[Finding]:
        program, isa = evidence[ProgramFacts], evidence.target.instruction_set
        yield from _npu_findings(evidence)
        kernels = [call for call in program.instructions() if (x := targets.kernel_library(call.op)) and x.support]
        if not kernels and not any(map(_has_stream, program.delegates)):
            raise Skip("the program has neither CMSIS-NN kernels nor an Ethos-U delegate")
        if kernels and not isa:
            raise Skip(f"{evidence.target.name} has no Cortex-M core")
        for call, fault in ((kernel, x) for kernel in kernels for x in kernel.faults if isa in x.instruction_sets):
            message, hint = f"{call.name} {fault.problem}", _remedy(fault, evidence)
            yield Finding(message=message, why=fault.why, hint=hint, origin=evidence.origin(call), method=call.method)
        measured = evidence.get(MeasureFacts)
        quantizes = any(call.quantizes and x.dtype == "int8" for call in kernels for x in call.writes)
        if isa == "mve" and quantizes and measured and measured.input_overshoot > _MVE_QUANTIZE_LIMIT:
            yield Finding(
                message=f"an input reaches {measured.input_overshoot:,.0f} steps of its scale",
                why="on MVE, quantize_per_tensor wraps round past 32,767 steps instead of clamping",
                hint="clamp the input, or calibrate on samples that include such values",
            )
        if unknown := [call.op for call in kernels if not call.tensors]:
            raise Skip(f"qpipe does not know this signature of {unknown[0]}")
        if any(_has_stream(x) and x.npu is None and not x.unreadable for x in program.delegates):
            raise Skip("the command stream is outside the file")


def _remedy(fault: KernelFault, evidence: Evidence) -> str:
    if fault.cause == "instruction-set":
        target = evidence.target
        return f"build it for this core: target: {{name: {target.name}, isa: {target.instruction_set}}}"
    if fault.cause == "limit" and evidence.is_audit:
        return "build the model with `qpipe build`, which avoids such calls"
    return (fault.fix and evidence.fix_hint(fault.fix)) or _AVOID


def _has_stream(delegate: Delegate) -> bool:
    return targets.delegate_kind(delegate.backend).has_streams


def _npu_findings(evidence: Evidence) -> Iterator[Finding]:
    npu = evidence.target.family.npu_setting(evidence.target)
    for index, (method, delegate) in enumerate(evidence[ProgramFacts].owned_delegates):
        if npu and delegate.npu and delegate.npu != npu.name:
            yield Finding(
                message=f"delegate {index} is compiled for {delegate.npu}",
                why=f"the driver of an {npu.name} refuses its command stream",
                hint=f"build it with target: {evidence.target.name}",
                method=method,
            )
