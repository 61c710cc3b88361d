"""Runs CMSIS-NN's kernels on the host.

Most are ExecuTorch's own Python references. Its convolution loops over channels and cannot dilate, and its average
pool and its softmax round otherwise than the C code, so those three are qpipe's own.
"""

from typing import Any

import torch
from executorch.exir.scalar_type import ScalarType
from executorch.exir.tensor import get_scalar_type
from torch import Tensor
from torch.nn import functional

from qpipe.worker.backends.cortex_m.softmax import softmax
from qpipe.worker.pte import kernels

OLDER_DEFAULTS = {"ceil_mode": False, "activation_min": -128, "activation_max": 127}
"""Before a kernel had one of these arguments, it acted as with this value."""


def call(op: str, values: list[Any]) -> None:
    if (given := kernels.bind(op, values)) is None:
        raise ValueError(f"{op} does not take {len(values) - 1} arguments")
    out, name = given.pop("out"), op.partition("::")[2].partition(".")[0]
    if "dtype" in given:
        given["dtype"] = get_scalar_type(ScalarType(given["dtype"]))
    if own := _OWN.get(name.removesuffix("_nhwc")):
        if name.endswith("_nhwc"):
            given["input"], out = given["input"].permute(0, 3, 1, 2), out.permute(0, 3, 1, 2)
        result = own(given)
    else:
        reference = kernels.operator(f"cortex_m::{name}")
        names = [argument.name for argument in reference._schema.arguments]
        result = reference(*(given.get(name, OLDER_DEFAULTS.get(name, torch.empty(0))) for name in names))
    if result.shape != out.shape:
        raise ValueError(f"{op} gives {list(result.shape)} for an output of {list(out.shape)}")
    out.copy_(result)


def _requantize(sums: Tensor, multipliers: Tensor, shifts: Tensor) -> Tensor:
    """Does as arm_nn_requantize does: a rounding high multiply, then a division that rounds halves away from zero."""
    multipliers, shifts = multipliers.long().view(-1, 1, 1), shifts.long().view(-1, 1, 1)
    right = (-shifts).clamp(min=0)
    high = (sums * (multipliers << shifts.clamp(min=0)) + (1 << 30)) >> 31
    rounded: Tensor = (high.abs() + ((1 << right) >> 1)) >> right
    return high.sign() * rounded


def _convolve(given: dict[str, Any]) -> Tensor:
    depthwise = "depth_multiplier" in given
    weight = given["weight"].permute((3, 0, 1, 2) if depthwise else (0, 3, 1, 2))
    top, left, bottom, right = (given["padding"] * 2)[:4]
    # Sums of this many 8-bit products are exact in float32, which is much the faster.
    exact = torch.float32 if int(weight.flatten(1).int().abs().sum(1).max()) * 255 < 1 << 24 else torch.float64
    source = functional.pad(given["input"].to(exact) + given["input_offset"], (left, right, top, bottom))
    groups = source.shape[1] // weight.shape[1]
    sums = (
        functional.conv2d(source, weight.to(exact), None, given["stride"], 0, given["dilation"], groups).round().long()
    )
    if given["bias"] is not None:
        sums += given["bias"].view(-1, 1, 1)
    codes = _requantize(sums, given["requantize_multipliers"], given["requantize_shifts"])
    codes += given["output_offset"]
    return codes.clamp(given["activation_min"], given["activation_max"])


def _average(given: dict[str, Any]) -> Tensor:
    geometry = given["kernel_size"], given["stride"], given["padding"], given.get("ceil_mode", False)
    mean = functional.avg_pool2d(given["input"].double(), *geometry, count_include_pad=False)
    return mean.sign() * (mean.abs() + 0.5).floor()


_OWN = {
    "quantized_conv2d": _convolve,
    "quantized_depthwise_conv2d": _convolve,
    "quantized_avg_pool2d": _average,
    "softmax": softmax,
}
