from collections.abc import Iterator

from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import graphs, patterns, qdq
from qpipe.worker.ir.rewrite import Builder


class QuantizedPad(Fix):
    """Gives the result of a zero pad the scale of its quantized argument, where a float operator reads it.

    The backend would give the pad a float input and a quantized output, and XNNPACK then fails to load the program.
    Zero has a code in any scale, so no value changes.
    """

    name = "quantized-pad"
    point = "converted"
    targets = ("xnnpack",)
    satisfies = "lowering-mismatch"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        for node in filter(patterns.is_constant_pad, graphs.calls(module)):
            source, readers = graphs.source(node), list(node.users)
            is_coded = qdq.is_dequantize(source) and qdq.has_encoding(source)
            if is_coded and not graphs.arguments(node)["value"] and not any(map(qdq.is_quantize, readers)):
                yield node
                build, encoding = Builder(node.next, like=node), qdq.encoding(source)
                same = build.dequantize(build.quantize(node, encoding), encoding)
                for reader in readers:
                    reader.replace_input_with(node, same)
