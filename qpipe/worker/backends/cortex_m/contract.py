"""States what CMSIS-NN's C code expects of a call, and which releases have it. Checks read the result as facts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from qpipe.facts.program import Instruction, KernelFault, Requirement
from qpipe.facts.requirements import EXECUTORCH
from qpipe.targets.cores import INSTRUCTION_SETS
from qpipe.worker.backends.cortex_m.limits import KernelCall, broken_limits

_OLDEST = (7, 0, 0)
"""ExecuTorch's kernels compile with no earlier release of CMSIS-NN."""
NEW_KERNELS = {
    "quantized_activation": (1, 4),
    **{f"quantized_{name}_nhwc": (1, 5) for name in ("conv2d", "depthwise_conv2d", "transpose_conv2d")},
    **{f"quantized_{name}": (1, 5) for name in ("avg_pool2d_nhwc", "max_pool2d_nhwc", "div")},
}
WIDE_CONVERSIONS = CHANNELS_LAST_PAD = (1, 3)
UNEVEN_PADDING = (1, 6)
_WIDE_ARGUMENTS = ("bias", "kernel_sum", "requantize_multipliers", "requantize_shifts")
_CHANNELS_LAST = [0, 2, 3, 1]
_SAME_ORDER = ("quantized_add", "quantized_mul", "quantized_div", "quantized_activation", "minimum", "maximum")
Fault = tuple[str, str]


@dataclass(frozen=True)
class Derived:
    """These follow from a call's constants, and from CMSIS-NN's own functions."""

    shifts: Sequence[int]
    bias_in_kernel_sum: bool
    scratch: Mapping[str, Mapping[str, int]]
    """The bytes that it needs are given by instruction set and by argument."""


def faults(call: Instruction, derived: Derived) -> Iterator[KernelFault]:
    for isa in INSTRUCTION_SETS:
        for problem, why in _isa_faults(call, isa, derived):
            yield KernelFault(instruction_sets=[isa], problem=problem, why=why, cause="instruction-set")
    for problem, why in (refusals := list(_refusals(call, derived.shifts))):
        yield KernelFault(instruction_sets=list(INSTRUCTION_SETS), problem=problem, why=why, cause="arguments")
    for isa in () if refusals else INSTRUCTION_SETS:  # the limits are those of calls that the C code takes
        for x in broken_limits(KernelCall.in_program(call, isa)):
            if not x.mended_in:
                yield KernelFault(instruction_sets=[isa], problem=x.problem, why=x.why, cause="limit", fix=x.fix)


def dim_orders(call: Instruction) -> dict[str, list[int]]:
    name, out = call.name, call.tensors["out"]
    data = {key: x for key, x in call.tensors.items() if not key.endswith("scratch") and key != "lut"}
    contiguous = {key: list(range(len(x.shape))) for key, x in data.items()}
    if name.endswith(("conv2d", "pool2d")):
        return contiguous | {"input": _CHANNELS_LAST, "out": _CHANNELS_LAST}
    # The C code takes any tensor that could be channels-last to be so, and pads it as such.
    if name == "pad" and data["input"].is_stored_as(_CHANNELS_LAST):
        return dict.fromkeys(data, _CHANNELS_LAST)
    if (name in _SAME_ORDER or call.converts) and all(x.shape == out.shape for x in data.values()):
        return dict.fromkeys(data, out.dim_order)
    if name in _SAME_ORDER and name.startswith("quantized_"):  # the one broadcast that they have is by channel
        return dict.fromkeys(data, _CHANNELS_LAST)
    return contiguous


def needs(call: Instruction) -> Iterator[Requirement]:
    limits = broken_limits(KernelCall.in_program(call, "scalar")) if call.tensors else []
    yield Requirement(library="CMSIS-NN", release=max((x.mended_in for x in limits if x.mended_in), default=_OLDEST))
    if call.name in NEW_KERNELS:
        yield Requirement(library=EXECUTORCH, release=NEW_KERNELS[call.name], feature=call.op)
    for release, feature in _of_executorch(call) if call.tensors else ():
        yield Requirement(library=EXECUTORCH, release=release, feature=feature)


def _of_executorch(call: Instruction) -> Iterator[tuple[tuple[int, int], str]]:
    if call.converts and any(x.dtype == "int16" for x in call.tensors.values()):
        yield WIDE_CONVERSIONS, f"int16 in {call.op}"
    if call.name == "pad" and call.reads[0].is_stored_as(_CHANNELS_LAST):
        yield CHANNELS_LAST_PAD, f"a channels-last tensor in {call.op}"  # 1.2 pads other axes, and says nothing
    if "conv2d" in call.name and len(call.options["padding"]) == 4:
        yield UNEVEN_PADDING, f"four amounts of padding in {call.op}"


def _isa_faults(call: Instruction, isa: str, derived: Derived) -> Iterator[Fault]:
    if call.name == "quantized_linear":
        if isa == "mve" and "kernel_sum" not in call.tensors:
            yield "has no kernel_sum", "the MVE kernel needs it, and fails without"
        elif isa == "mve" and "bias" in call.tensors and derived.bias_in_kernel_sum:
            yield "has a bias that its kernel_sum does not hold", "the MVE kernel ignores bias, so it is lost"
        elif isa != "mve" and derived.bias_in_kernel_sum:
            yield (
                "has its bias folded into kernel_sum, as for MVE",
                f"the {isa} kernel ignores kernel_sum, so the bias is lost",
            )
    if call.name == "quantized_avg_pool2d" and isa == "dsp" and "scratch" not in call.tensors:
        yield "has no scratch, as before ExecuTorch 1.4", "the DSP kernel needs it, and fails without"
    for argument, needed in derived.scratch.get(isa, {}).items():
        if (given := call.tensors[argument].bytes if argument in call.tensors else 0) < needed:
            yield (
                f"has {given} bytes of {argument}, and needs {needed} on {isa}",
                "it writes past the buffer, into other tensors",
            )


def _refusals(call: Instruction, shifts: Sequence[int]) -> Iterator[Fault]:
    """Yields what the C code cannot do on any instruction set."""
    name, tensors, options = call.name.removesuffix("_nhwc"), call.tensors, call.options
    fails, first = "the C kernel fails or aborts", call.reads[0]
    narrow = ("int8", "int16") if call.converts or name == "quantized_div" else ("int8",)
    for argument, tensor in tensors.items():
        is_real = (call.quantizes and argument == "input") or (call.dequantizes and argument == "out")
        allowed = ("float32",) if is_real else ("int32",) if argument in _WIDE_ARGUMENTS else narrow
        if tensor.dtype not in allowed and not argument.endswith("scratch"):
            yield f"gets {tensor.dtype} for {argument}", f"the C kernel takes {' or '.join(allowed)}"
    if any(abs(shift) > 31 for shift in shifts):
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
    if name in ("pad", "transpose", "minimum", "maximum") and any(len(x.shape) > 4 for x in call.reads):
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
