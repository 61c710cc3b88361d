"""Describes and runs CMSIS-NN's kernels, in a program from any source."""

from collections.abc import Callable
from typing import Any

import executorch.backends.cortex_m.ops.operators  # noqa: F401 (registers them)

from qpipe.facts.program import Instruction, Tensor
from qpipe.worker.backends.cortex_m import contract, emulation, scratch
from qpipe.worker.pte.support import KernelSupport


class Cmsis(KernelSupport):
    engine = "Python references for CMSIS-NN kernels"
    approximated = ("quantized_div",)  # the C code rounds halves away from zero, and the reference to even
    later_arguments = ("ceil_mode", "output_scratch", "scratch", "activation_max", "activation_min")

    def describe(self, call: Instruction, constant: Callable[[Tensor], Any]) -> Instruction:
        if not call.tensors:
            return call.model_copy(update={"dim_orders": {}, "needs": list(contract.needs(call))})
        if problem := _malformation(call):
            raise ValueError(f"{call.name} {problem}")
        faults, orders = list(contract.faults(call, _derived(call, constant))), contract.dim_orders(call)
        return call.model_copy(update={"faults": faults, "dim_orders": orders, "needs": list(contract.needs(call))})

    def call(self, op: str, values: list[Any]) -> None:
        emulation.call(op, values)


def _malformation(call: Instruction) -> str | None:
    """Finds arguments that no exporter writes, and that the checks therefore do not expect."""
    tensors, options = call.tensors, call.options
    if "2d" in call.name and any(len(tensors[key].shape) != 4 for key in ("input", "weight", "out") if key in tensors):
        return "has a tensor of other than four axes"
    if "conv2d" in call.name and (len(options["padding"]) < 2 or min(options["stride"], default=0) < 1):
        return "has no padding or no stride"
    if call.name == "transpose" and len(options["perm"]) != len(tensors["input"].shape):
        return "has an order that is not its input's"
    if call.name == "pad" and not len(options["pre_pad"]) == len(options["post_pad"]) > 0:
        return "has amounts that are not in pairs"
    return "has no axis" if call.name == "softmax" and not tensors["input"].shape else None


def _derived(call: Instruction, constant: Callable[[Tensor], Any]) -> contract.Derived:
    tensors, options, has_bias = call.tensors, call.options, False
    shifts = [*(x for name, x in options.items() if name.endswith("shift")), *options.get("requantize_shifts", [])]
    if "requantize_shifts" in tensors and tensors["requantize_shifts"].has_data:
        shifts += constant(tensors["requantize_shifts"]).tolist()
    if "kernel_sum" in tensors and tensors["kernel_sum"].has_data and tensors["weights"].has_data:
        weights = constant(tensors["weights"]) + options["filter_offset"]
        folded = constant(tensors["kernel_sum"]).ravel() - options["input_offset"] * weights.sum(-1)
        has_bias = bool((folded != (constant(tensors["bias"]).ravel() if "bias" in tensors else 0)).any())
    return contract.Derived(shifts, has_bias, scratch.scratch_needed(call.name, tensors, options))
