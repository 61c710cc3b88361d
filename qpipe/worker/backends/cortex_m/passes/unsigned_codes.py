from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix, Repaired
from qpipe.worker.ir import graphs, qdq
from qpipe.worker.ir.qdq import Encoding
from qpipe.worker.ir.rewrite import Builder

aten = torch.ops.aten


class UnsignedCodes(Fix):
    """Converts between `uint8` and `int8` values by flipping their top bit, without going through float.

    CMSIS-NN takes only signed integers, so two portable kernels pass over an unsigned input or output. Firmware that
    can subtract 128 as it copies an image in saves both, with `dtype: int8`.
    """

    name = "unsigned-codes"
    kind = "lowering"
    point = "coded"
    targets = ("cortex-m",)
    satisfies = "budget"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Repaired]:
        for node in qdq.quantizers(module):
            source = graphs.source(node)
            if qdq.has_encoding(source) and _differ_in_sign_only(qdq.encoding(source), qdq.encoding(node)):
                yield Repaired(node, f"the CPU passes twice over {graphs.value(node).numel():,} bytes")
                build, codes = Builder(node), graphs.source(source)
                if qdq.encoding(node).dtype == torch.int8:
                    build.replace(build(aten._to_copy.default, _flipped(build, codes), dtype=torch.int8))
                else:
                    build.replace(_flipped(build, build(aten._to_copy.default, codes, dtype=torch.uint8)))


def _differ_in_sign_only(*pair: Encoding) -> bool:
    return {x.dtype for x in pair} == {torch.int8, torch.uint8} and pair[0].range == pair[1].range


def _flipped(build: Builder, unsigned: Node) -> Node:
    return build(aten.bitwise_xor.Scalar, unsigned, 128)
