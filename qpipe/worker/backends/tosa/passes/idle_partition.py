from collections.abc import Iterator

from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import graphs, moves, patterns, qdq
from qpipe.worker.ir.rewrite import Builder


class IdlePartition(Fix):
    """Reshapes the quantized integers themselves, where a delegate would get nothing else to do.

    That is a `view` or a `clone` between an input, an output and an operator on the CPU. The partitioner leaves it to
    the CPU too, which would then convert the tensor to float and back for it.
    """

    name = "idle-partition"
    kind = "lowering"
    point = "converted"
    requires = ("tosa-delegate",)
    satisfies = "cpu-fallback"
    after = ("choice-on-codes",)

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        fixed, seen = graphs.constants(module), set[Node]()
        for start in qdq.quantizers(module):
            if start in seen or start in fixed or not _codes_behind(start):
                continue
            seen.update(around := graphs.reachable(start, _neighbours))
            if any(_is_work(node) or context.stays_float(node) for node in around):
                continue
            for quantize in sorted(filter(qdq.is_quantize, around)):
                if codes := _codes_behind(quantize):
                    yield graphs.source(quantize)
                    build = Builder(quantize, like=graphs.source(quantize))
                    build.replace(build.reshape(codes, graphs.shape(quantize)))


def _is_idle(node: Node) -> bool:
    is_sized = graphs.is_float(node) and graphs.moves_data(node) and len(node.all_input_nodes) == 1
    return is_sized and qdq.is_dequantize(graphs.source(node)) and moves.keeps_order(node)


def _is_work(node: Node) -> bool:
    """State counts too, since the passes that keep it in integers look for its conversions."""
    is_quantized = patterns.is_annotated(node) and node.op == "call_function" and not qdq.is_conversion(node)
    return (is_quantized and not _is_idle(node)) or graphs.mutates(node) or node.op == "get_attr"


def _neighbours(node: Node) -> list[Node]:
    return [*node.all_input_nodes, *node.users] if qdq.is_conversion(node) or _is_idle(node) else []


def _codes_behind(quantize: Node) -> Node | None:
    """Finds the codes that a Q gives again, in the same order."""
    source = graphs.source(quantize)
    source = graphs.source(source) if _is_idle(source) else source
    is_coded = qdq.is_dequantize(source) and qdq.has_encoding(source) and qdq.has_encoding(quantize)
    return graphs.source(source) if is_coded and qdq.encoding(source) == qdq.encoding(quantize) else None
