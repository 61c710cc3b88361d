"""ExecuTorch's own kernels, which every target falls back to."""

from qpipe.targets.base import KernelLibrary, Target
from qpipe.targets.family import Family


class Portable(Family):
    name = "portable"
    targets = (Target("portable", "portable", "qpipe.worker.backends.base:Backend", schemes=(), delegates=False),)
    kernels = (
        KernelLibrary("quantized_decomposed", "quantized_kernels", takes_codes=True),
        KernelLibrary("aten", "portable_kernels"),
        KernelLibrary("dim_order_ops", "portable_kernels"),
    )
    needs_shim = False
