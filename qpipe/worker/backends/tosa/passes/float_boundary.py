from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import graphs, patterns, qdq

_TAG = "delegation_tag"


class FloatBoundary(Fix):
    """Moves to the CPU each operator that would pass integers across a delegate's boundary where float is declared.

    An operator such as `roll` decomposes into views and a core. When the core is refused, a view ends the partition:
    the program declares float32 there, and the delegate, having folded the dequantize operator into the view, writes
    int8. Such nodes go to the CPU, until each boundary is a quantize operator, a dequantize operator, or a tensor that
    really is float. So does an int64 constant that the CPU reads.
    """

    name = "float-boundary"
    point = "partitioned"
    requires = ("tosa-delegate",)
    satisfies = "delegate-boundary"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        # The partitioner moves each result of a split to the split's partition, and leaves its Q behind.
        for quantize in (x for x in graphs.calls(module) if qdq.is_quantize(x) and x.meta.get(_TAG)):
            if graphs.is_call(part := graphs.source(quantize), "getitem") and part.meta.get(_TAG):
                quantize.meta[_TAG] = part.meta[_TAG]
        while misplaced := [node for node in graphs.calls(module) if _is_cut_off(node) or _is_narrowed(node)]:
            for node in misplaced:
                yield node
                del node.meta[_TAG]
        # A constant belongs to a partition only if all its users do, and a partition of conversions alone is empty.
        for tag in {node.meta.get(_TAG) for node in module.graph.nodes} - {None}:
            members = [node for node in graphs.calls(module) if node.meta.get(_TAG) == tag]
            if all(qdq.is_conversion(x) or graphs.is_call(x, "view") for x in members):
                for node in members:
                    del node.meta[_TAG]
        for node in module.graph.find_nodes(op="placeholder"):
            if any(user.meta.get(_TAG) != node.meta.get(_TAG) for user in node.users):
                node.meta.pop(_TAG, None)


def _is_cut_off(node: Node) -> bool:
    """A quantized operator works on codes, which takes its DQs and its Q in the same partition."""
    if not (tag := node.meta.get(_TAG)) or not _works_on_codes(node):
        return False
    inputs = [x for x in node.all_input_nodes if graphs.is_float(x) and x.op != "placeholder"]
    return any(other.meta.get(_TAG) != tag for other in (*inputs, *(node.users if graphs.is_float(node) else ())))


def _is_narrowed(node: Node) -> bool:
    """A delegate makes an int64 constant in 32 bits, so its readers have to be in the same partition."""
    if not (tag := node.meta.get(_TAG)) or node.all_input_nodes:
        return False
    return graphs.value(node).dtype == torch.int64 and any(x.meta.get(_TAG) != tag for x in node.users)


def _works_on_codes(node: Node) -> bool:
    if graphs.is_call(node, "getitem"):
        return _works_on_codes(graphs.source(node))
    return patterns.is_annotated(node) and not qdq.is_conversion(node)
