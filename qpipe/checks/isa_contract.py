"""Was the program built for this core and this NPU?"""

from collections.abc import Iterator

from qpipe import targets
from qpipe.checks._base import Check, Evidence, Finding, Skip
from qpipe.facts.cmsis import Call, Limit, broken_limits
from qpipe.facts.numerics import MeasureFacts
from qpipe.facts.program import Delegate, Instruction, ProgramFacts
from qpipe.targets.cortex_m import CMSIS_NN
from qpipe.targets.ethos_u import accelerator

_MVE_QUANTIZE_LIMIT = 32767
_WIDE_ARGUMENTS = ("bias", "kernel_sum", "requantize_multipliers", "requantize_shifts")
_AVOID = "change the operator, or keep it in float with an override"
Fault = tuple[str, str]


class IsaContract(Check):
    """Kernel arguments, scratch sizes and the NPU configuration suit the declared core.

    CMSIS-NN has three implementations of most kernels, for MVE, DSP and scalar cores, and they want different
    arguments. The Python references accept all of them, so no run on the host shows these faults:

    - Linear on MVE reads its bias from `kernel_sum`; elsewhere it reads `bias`, and silently ignores `kernel_sum`.
    - Scratch buffers differ in size, and the runtime does not check them by default.
    - Some calls are silently wrong, or write past their buffers: convolutions over tens of thousands of positions or
      with more padding than their windows, strided ones over a single row on MVE, grouped ones without a bias,
      transposes of very wide matrices, a softmax of 512 elements or more, and a `minimum` or `maximum` with one value
      for each channel.
    - On MVE, quantizing wraps round for values beyond 32,767 steps.
    - The C kernels refuse types, shapes, shifts and options that the references take.
    - An Ethos-U runs only a command stream for its own product and number of MACs.

    `fixes: auto` rewrites those calls. Build for the core that the firmware is compiled for. The header from `outputs:
    [c-array]` enforces that.
    """

    name = "isa-contract"

    def run(self, evidence: Evidence) -> Iterator[Finding]:
        program, isa = evidence[ProgramFacts], evidence.target.instruction_set
        yield from _npu_findings(evidence)
        kernels = [step for step in program.instructions() if CMSIS_NN.has(step.op)]
        if not kernels and not any(map(_has_stream, program.delegates)):
            raise Skip("the program has neither CMSIS-NN kernels nor an Ethos-U delegate")
        if kernels and not isa:
            raise Skip(f"{evidence.target.name} has no Cortex-M core")
        rebuild = f"build it for this core: target: {{name: {evidence.target.name}, isa: {isa}}}"
        for step in filter(lambda step: step.tensors, kernels):
            faults = [(fault, rebuild) for fault in _isa_faults(step, isa or "")]
            if refusals := list(_refusals(step)):
                faults += [(fault, _AVOID) for fault in refusals]
            else:  # the limits are those of calls that the C code takes
                limits = [x for x in broken_limits(Call.in_program(step, isa or "")) if not x.mended_in]
                faults += [((limit.problem, limit.why), _remedy(limit, evidence)) for limit in limits]
            for (problem, why), hint in faults:
                yield Finding(
                    message=f"{step.name} {problem}",
                    why=why,
                    hint=hint,
                    origin=evidence.origin(step),
                    method=step.method,
                )
        measured = evidence.get(MeasureFacts)
        quantizes = any(step.quantizes and x.dtype == "int8" for step in kernels for x in step.writes)
        if isa == "mve" and quantizes and measured and measured.input_overshoot > _MVE_QUANTIZE_LIMIT:
            yield Finding(
                message=f"an input reaches {measured.input_overshoot:,.0f} steps of its scale",
                why="on MVE, quantize_per_tensor wraps round past 32,767 steps instead of clamping",
                hint="clamp the input, or calibrate on samples that include such values",
            )
        if unknown := [step.op for step in kernels if not step.tensors]:
            raise Skip(f"qpipe does not know this signature of {unknown[0]}")
        if any(_has_stream(x) and x.npu_product is None and not x.unreadable for x in program.delegates):
            raise Skip("the command stream is outside the file")


def _remedy(limit: Limit, evidence: Evidence) -> str:
    if evidence.is_audit:
        return "build the model with `qpipe build`, which avoids such calls"
    return (limit.fix and evidence.fix_hint(limit.fix)) or _AVOID


def _has_stream(delegate: Delegate) -> bool:
    return targets.delegate_kind(delegate.backend).has_streams


def _npu_findings(evidence: Evidence) -> Iterator[Finding]:
    for index, (method, delegate) in enumerate(evidence[ProgramFacts].owned_delegates):
        if _has_stream(delegate) and evidence.target.kind.npu and delegate.npu_product is not None:
            built_for = accelerator(delegate.npu_product, delegate.npu_macs)
            if built_for != evidence.target.kind.chip:
                yield Finding(
                    message=f"delegate {index} is compiled for {built_for}",
                    why=f"the driver of an {evidence.target.kind.chip} refuses its command stream",
                    hint=f"build it with target: {evidence.target.name}",
                    method=method,
                )


def _isa_faults(step: Instruction, isa: str) -> Iterator[Fault]:
    if step.name == "quantized_linear":
        if isa == "mve" and "kernel_sum" not in step.tensors:
            yield "has no kernel_sum", "the MVE kernel needs it, and fails without"
        elif isa == "mve" and "bias" in step.tensors and step.bias_in_kernel_sum:
            yield "has a bias that its kernel_sum does not hold", "the MVE kernel ignores bias, so it is lost"
        elif isa != "mve" and step.bias_in_kernel_sum:
            yield (
                "has its bias folded into kernel_sum, as for MVE",
                f"the {isa} kernel ignores kernel_sum, so the bias is lost",
            )
    for argument, needed in step.scratch_needed.get(isa, {}).items():
        if (given := step.tensors[argument].bytes if argument in step.tensors else 0) < needed:
            yield (
                f"has {given} bytes of {argument}, and needs {needed} on {isa}",
                "it writes past the buffer, into other tensors",
            )


def _refusals(step: Instruction) -> Iterator[Fault]:
    """What the C code of every instruction set cannot do."""
    name, tensors, options = step.name.removesuffix("_nhwc"), step.tensors, step.options
    fails, first = "the C kernel fails or aborts", step.reads[0]
    narrow = ("int8", "int16") if step.converts or name == "quantized_div" else ("int8",)
    for argument, tensor in tensors.items():
        is_real = (step.quantizes and argument == "input") or (step.dequantizes and argument == "out")
        allowed = ("float32",) if is_real else ("int32",) if argument in _WIDE_ARGUMENTS else narrow
        if tensor.dtype not in allowed and not argument.endswith("scratch"):
            yield f"gets {tensor.dtype} for {argument}", f"the C kernel takes {' or '.join(allowed)}"
    if step.shifts and not -31 <= step.shifts[0] <= step.shifts[1] <= 31:
        yield "has a requantization shift outside -31 to 31", "the C kernel aborts, or shifts by an undefined amount"
    if name == "quantized_depthwise_conv2d" and first.shape[0] != 1:
        yield f"has a batch of {first.shape[0]}", "the C kernel takes a batch of one"
    if name == "quantized_max_pool2d" and (options.get("ceil_mode") or set(options["dilation"]) != {1}):
        yield "uses dilation or ceil mode", fails
    if name == "quantized_max_pool2d" and options["input_zero_point"] != options["output_zero_point"]:
        yield "changes the zero point", fails
    if name.endswith("pool2d") and any(len(options[key]) != 2 for key in ("kernel_size", "stride", "padding")):
        yield "does not give its window, stride and padding as pairs", fails
    if name.endswith("conv2d") and any(len(options[key]) != 2 for key in ("stride", "dilation")):
        yield "does not give its stride and dilation as pairs", fails
    if name == "quantized_transpose_conv2d" and set(options["dilation"]) != {1}:
        yield "is dilated", "the C kernel ignores dilation"
    if name == "quantized_linear" and len(set(options["requantize_multipliers"])) > 1:
        yield "has a scale for each channel", "the C kernel uses the first for all"
    if name == "softmax" and (
        options["dim"] % len(first.shape) != len(first.shape) - 1 or options["output_zero_point"] != -128
    ):
        yield "is not over the last axis with an output zero point of -128", fails
    if name in ("pad", "transpose", "minimum", "maximum") and any(len(x.shape) > 4 for x in step.reads):
        yield "has more than four axes", "the C kernel handles four"
    if name == "pad" and min(options["pre_pad"] + options["post_pad"]) < 0:
        yield "has negative padding", "the C kernel takes it as a huge size"
    if name == "quantized_activation" and tensors["lut"].elements != 256:
        yield "has a table of other than 256 entries", fails
    if name in ("quantized_add", "quantized_mul", "quantized_div") and (other := tensors["other"]).shape != first.shape:
        by_channel = len(first.shape) == len(other.shape) == 4 and first.shape[1] == other.shape[1] == min(
            first.elements, other.elements
        )
        if name == "quantized_div" or not by_channel:
            yield f"broadcasts {first.shape} with {other.shape}", fails
