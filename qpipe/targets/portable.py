"""Describes ExecuTorch's own kernels, which every target falls back to."""

from qpipe.targets.base import KernelLibrary, Target
from qpipe.targets.family import Family

_PORTABLE = "portable_kernels", "EXECUTORCH_BUILD_PORTABLE_OPS", "kernels/portable/functions.yaml"
_QUANTIZED = "quantized_kernels", "EXECUTORCH_BUILD_KERNELS_QUANTIZED", "kernels/quantized/quantized.yaml"

# Measured on a Cortex-M4. They are large because firmware links a kernel's code for every dtype.
_PORTABLE_FLASH = {
    "_clone_dim_order.out": 3952,
    "_softmax.out": 8108,
    "_to_dim_order_copy.out": 36088,
    "add.out": 21824,
    "addmm.out": 29920,
    "argmax.out": 7584,
    "bmm.out": 8544,
    "cat.out": 15968,
    "clamp.out": 14816,
    "constant_pad_nd.out": 15208,
    "convolution.out": 31080,
    "copy_": 21080,
    "div.out": 9216,
    "expand_copy.out": 2984,
    "hardtanh.out": 7328,
    "index_select.out": 1960,
    "mean.out": 42848,
    "mul.out": 19200,
    "native_layer_norm.out": 7532,
    "permute_copy.out": 3816,
    "relu.out": 1952,
    "select_copy.int_out": 1640,
    "sigmoid.out": 8108,
    "slice_copy.Tensor_out": 3304,
    "sub.out": 16704,
}
_QUANTIZED_FLASH = {
    "dequantize_per_channel.out": 46400,
    "dequantize_per_tensor.out": 4928,
    "quantize_per_tensor.out": 6664,
}


class PortableFamily(Family):
    name = "portable"
    targets = (
        Target(
            "portable",
            "portable",
            "qpipe.worker.backends.base:Backend",
            schemes=(),
            delegates=False,
            sizes_may_vary=True,
        ),
    )
    kernels = (
        KernelLibrary("quantized_decomposed", *_QUANTIZED, takes_codes=True, flash_bytes=_QUANTIZED_FLASH),
        KernelLibrary("aten", *_PORTABLE, flash_bytes=_PORTABLE_FLASH),
        KernelLibrary("dim_order_ops", *_PORTABLE, flash_bytes=_PORTABLE_FLASH),
    )
    needs_shim = False


FAMILY = PortableFamily()
