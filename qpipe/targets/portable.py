"""Describes ExecuTorch's own kernels, which every target falls back to."""

from qpipe.targets.base import KernelLibrary, Target
from qpipe.targets.family import Family

_PORTABLE = "portable_kernels", "EXECUTORCH_BUILD_PORTABLE_OPS", "kernels/portable/functions.yaml"
_QUANTIZED = "quantized_kernels", "EXECUTORCH_BUILD_KERNELS_QUANTIZED", "kernels/quantized/quantized.yaml"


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
        KernelLibrary("quantized_decomposed", *_QUANTIZED, takes_codes=True),
        KernelLibrary("aten", *_PORTABLE),
        KernelLibrary("dim_order_ops", *_PORTABLE),
    )
    needs_shim = False


FAMILY = PortableFamily()
