import dataclasses
from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import graphs, qdq


class NegationScale(Fix):
    """Keeps a negation at its argument's scale, and rescales after it.

    TOSA's `NEGATE` cannot rescale, but the quantizer gives its result a range of its own. That is right only while one
    range mirrors the other. A ReLU or a concatenation after it, or a trimmed outlier, leaves every value off by the
    ratio of the two scales.
    """

    name = "negation-scale"
    point = "converted"
    requires = ("tosa-delegate",)
    satisfies = "lowering-mismatch"
    before = ("choice-on-codes",)

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        for node in graphs.calls(module, "neg"):
            source, users = graphs.source(node), list(node.users)
            if not (qdq.is_dequantize(source) and all(map(qdq.has_encoding, (source, *users)))):
                continue
            before = qdq.encoding(source)
            zero_point = 0 if before.dtype == torch.int16 else before.lowest + before.highest - before.zero_point
            for quantize in users:
                steps_off = abs(before.scale / qdq.encoding(quantize).scale - 1) * before.highest
                if steps_off > 0.25:
                    yield node
                    mirrored = dataclasses.replace(before, zero_point=zero_point)
                    quantize.update_arg(0, qdq.round_trip(node, mirrored, quantize))
