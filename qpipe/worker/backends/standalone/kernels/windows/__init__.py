"""Writes the fast kernels of integer layers that slide a window: convolutions, linear layers and pools.

A convolution is a driver in C, which lays out the windows of some pixels, and a micro-kernel that computes them. The
micro-kernel is assembly for the DSP extension or for MVE, with a twin in portable C that reads the same weights.
"""

from qpipe.worker.backends.standalone.kernels.stage import CoreModel, KernelStage
from qpipe.worker.backends.standalone.kernels.windows import depthwise, gemm, matching
from qpipe.worker.backends.standalone.kernels.windows.convolution import ConvolutionStage
from qpipe.worker.backends.standalone.kernels.windows.pooling import PoolStage
from qpipe.worker.backends.standalone.schedule import Call


def stages(call: Call, core: CoreModel, *, shares_weights: bool) -> list[KernelStage]:
    """Lists the stages whose preconditions hold for a call."""
    if not (layer := matching.match(call)):
        return []
    if layer.kind in ("sum", "max"):
        stage = PoolStage(call, core, layer)
        return [stage] if stage.is_exact else []
    variants = (
        gemm.variants(layer, core, shares=shares_weights) if layer.kind == "conv" else depthwise.variants(layer, core)
    )
    return [ConvolutionStage(call, core, variant) for variant in variants]
