from collections.abc import Iterator

from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import graphs


class SelectedTable(Fix):
    """Keeps both choices of a quantized `where` as integers.

    If the first is the result of a function that becomes a table, such as `tanh`, ExecuTorch takes it for float and
    converts the second to match. Lowering then fails.
    """

    name = "selected-table"
    point = "tosa"
    requires = ("tosa-delegate",)
    satisfies = "cpu-fallback"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        for node in graphs.calls(module, "where"):
            _, first, second = node.args
            assert isinstance(first, Node) and isinstance(second, Node)
            if graphs.is_call(second, "to_dim_order") and graphs.is_float(second) and not graphs.is_float(first):
                yield node
                node.update_arg(2, graphs.source(second))
                node.meta["val"] = graphs.value(node).to(graphs.value(first).dtype)
