"""Makes a TOSA graph round as TFLite's kernels do, for a model from a quantized .tflite file."""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import tosa_serializer as ts
from executorch.backends.arm.operators.op_tosa_rescale import RescaleVisitor
from torch.fx import GraphModule

from qpipe.worker.ir import graphs


def twice() -> AbstractContextManager[object]:
    """ExecuTorch writes every RESCALE as one that rounds once."""
    build = RescaleVisitor._build_rescale  # private

    def with_mode(visitor: Any, **given: Any) -> None:
        # TFLite rounds 48-bit sums once. In an addition only a tie would differ, and there Vela's streams do too.
        once = given["input_node"].dtype == ts.DType.INT48 or graphs.is_call(graphs.source(given["node"]), "add", "sub")
        build(visitor, **(given if once else given | {"rounding_mode": ts.RoundingMode.DOUBLE_ROUND}))

    return mock.patch.object(RescaleVisitor, "_build_rescale", with_mode)


def average_codes(module: GraphModule) -> bool:
    """Takes the zero point out of each average pool, so that a tie goes away from the code 0."""
    for pool in graphs.calls(module, "avg_pool2d"):
        sides = [pool.meta.get(key, {}).get(0) for key in ("input_qparams", "output_qparams")]
        if all(sides) and sides[0] == sides[1] and not any(graphs.per_axis(graphs.arguments(pool)["padding"], 2)):
            pool.meta["input_qparams"] = pool.meta["output_qparams"] = {0: sides[0]._replace(zp=0)}
    return False
