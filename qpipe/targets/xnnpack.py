"""Describes the XNNPACK target, which is for application cores."""

from qpipe.targets.base import Capabilities, DelegateKind, Target
from qpipe.targets.family import Family


class XnnpackFamily(Family):
    name = "xnnpack"
    features = ("integer-kernels",)
    targets = (
        Target(
            "xnnpack",
            "xnnpack",
            "qpipe.worker.backends.xnnpack:Xnnpack",
            schemes=("a8w8", "dynamic"),
            io=("float", "int8"),
            sizes_may_vary=True,
        ),
    )
    delegate = DelegateKind(
        "XnnpackBackend",
        "qpipe.worker.backends.xnnpack.delegate:Subgraphs",
        "xnnpack_backend",
        runs_in="runtime",
        follows_dim_order=True,
        keeps_clamps=True,
        handle_bytes=272,
        option="EXECUTORCH_BUILD_XNNPACK",
    )
    needs_shim = False

    def capabilities(self, target: Target) -> Capabilities:
        return Capabilities(takes_float=True, shares_weights=False)


FAMILY = XnnpackFamily()
