"""Asks CMSIS-NN how much scratch memory a call needs on each instruction set."""

from typing import Any

from executorch.backends.cortex_m.library import cmsis_nn
from executorch.backends.cortex_m.passes.scratch_buffer_sizes import required_cmsis_nn_buffer_sizes
from torch.fx import Node

from qpipe.facts.program import Tensor
from qpipe.targets.cores import INSTRUCTION_SETS


def scratch_needed(name: str, tensors: dict[str, Tensor], options: dict[str, Any]) -> dict[str, dict[str, int]]:
    """Before ExecuTorch planned scratch buffers, kernels allocated their own, so there is nothing to ask."""
    if "scratch" not in tensors:
        return {}
    return {isa: _sizes(getattr(cmsis_nn.Backend, isa.upper()), name, tensors, options) for isa in INSTRUCTION_SETS}


def _sizes(isa: Any, name: str, tensors: dict[str, Tensor], options: dict[str, Any]) -> dict[str, int]:
    kind = isa, cmsis_nn.DataType.A8W8
    if name == "quantized_batch_matmul":
        _, columns, inner = tensors["rhs_transposed"].shape
        return {"scratch": cmsis_nn.fully_connected_buffer_size(*kind, filter_nhwc=[inner, -1, -1, columns])}

    def nhwc(argument: str) -> list[int]:
        shape = tensors[argument].shape
        return shape if name.endswith("_nhwc") else [shape[0], *shape[2:], shape[1]]

    source, result = nhwc("input"), nhwc("out")
    if "avg_pool" in name:
        return {"scratch": cmsis_nn.avgpool_buffer_size(*kind, dim_dst_width=result[2], ch_src=source[3])}
    weight = tensors["weight"].shape
    geometry = {
        "input_nhwc": source,
        "filter_nhwc": weight,
        **{f"{key}_hw": options[key][:2] for key in ("padding", "stride", "dilation")},
        **{key: options[key] for key in ("input_offset", "output_offset", "activation_min", "activation_max")},
    }
    if "depthwise" in name:
        size = cmsis_nn.depthwise_conv_wrapper_buffer_size
        return {"scratch": size(*kind, output_nhwc=result, ch_mult=options["depth_multiplier"], **geometry)}
    if "transpose" not in name:
        return {"scratch": cmsis_nn.convolve_wrapper_buffer_size(*kind, output_nhwc=result, **geometry)}
    geometry["padding_offsets_hw"] = options["output_padding"]
    scratch = cmsis_nn.transpose_conv_buffer_size(*kind, output_nhwc=result, **geometry)
    if not (reversed_weights := cmsis_nn.transpose_conv_reverse_conv_buffer_size(*kind, **geometry)):
        # Its answer takes the stride in height for that in width, and the kernel does not.
        (channels, height, width, _), (down, across) = weight, options["stride"]
        scratch = max(scratch, 4 * channels * max(height, down) * ((source[2] - 1) * across + max(width, across)))
    return {"scratch": scratch, "output_scratch": reversed_weights}


def in_graph(node: Node, isa: str) -> int:
    """Gives the bytes for a call whose buffers have no sizes yet."""
    return sum(required_cmsis_nn_buffer_sizes(node, getattr(cmsis_nn.Backend, isa.upper())) or ())
