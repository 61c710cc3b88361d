from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import floats, graphs, patterns, qdq

_LAYERS = ("SVDF", "UNIDIRECTIONAL_SEQUENCE_LSTM")


class WideRecurrence(Fix):
    """Keeps in float the 16-bit parts of an LSTM or an SVDF from an 8-bit .tflite file.

    ExecuTorch has no Cortex-M kernel for 16 bits, and 8 bits would not give the file's codes. `cpu-fallback` warns of
    it once, where it would fail the build for each matrix product.
    """

    name = "wide-recurrence"
    kind = "lowering"
    point = "converted"
    targets = ("cortex-m",)
    satisfies = "cpu-fallback"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        layers: dict[str, list[Node]] = {}
        for node in graphs.calls(module):
            for name, kind in node.meta.get("nn_module_stack", {}).values():
                if kind in _LAYERS and not (
                    qdq.is_conversion(node) or graphs.mutates(node) or patterns.is_annotated(node)
                ):
                    layers.setdefault(name, []).append(node)
        for nodes in layers.values():
            if any(qdq.has_encoding(x) and qdq.encoding(x).dtype == torch.int16 for node in nodes for x in node.users):
                yield nodes[0]
                floats.keep(nodes)
