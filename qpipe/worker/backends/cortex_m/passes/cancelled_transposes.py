from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from qpipe.fixes import Context, Declined
from qpipe.worker.backends.cortex_m.passes import _calls as calls
from qpipe.worker.backends.cortex_m.passes import _padding as padding
from qpipe.worker.backends.cortex_m.passes._liveness import Liveness
from qpipe.worker.ir import graphs, origins
from qpipe.worker.ir.rewrite import Builder

_ELEMENTWISE = {
    "quantized_add": 2,
    "quantized_mul": 2,
    "minimum": 2,
    "maximum": 2,
    "quantized_activation": 1,
    "clamp": 1,
}
"""Each of these goes through so many of its tensors element by element."""


class CancelledTransposes(calls.KernelOptimization):
    """Removes a transpose that undoes or repeats another, also across sums, products, activations and padding.

    Each convolution gets transposes around it, and ExecuTorch cancels only those in a plain chain. Others stay around a
    skip connection, a gate, or a 1-D layer's padding, and each copies the whole tensor.
    """

    name = "cancelled-transposes"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node | Declined]:
        orders, peak = _Orders(), None
        for node in module.graph.nodes:
            wanted = orders.describe(node)
            if _copies(node, wanted) and orders.is_free(wanted, _is_private(graphs.source(node))):
                peak = peak or max(Liveness(module, context).live)
                build = Builder(node)
                users = node.replace_all_uses_with(result := orders.make(build, wanted, graphs.shape(node)))
                if max(Liveness(module, context).live) <= peak:
                    yield node
                    module.graph.eliminate_dead_code()
                    continue
                for user in users:
                    user.replace_input_with(result, node)
                module.graph.eliminate_dead_code()
                yield Declined(node, "what it undoes would have to be kept, in a larger arena")
            orders.add(node)


class _Order(NamedTuple):
    """Stands for a computed tensor with its axes of more than one element in some order."""

    root: Node
    axes: tuple[int, ...]


def _only_reorders(node: Node) -> bool:
    if graphs.is_call(node, "view", "clone_dim_order"):
        before, after = (graphs.value(x) for x in (graphs.source(node), node))
        is_plain = before.is_contiguous() and after.is_contiguous()
        return is_plain and [size for size in before.shape if size > 1] == [size for size in after.shape if size > 1]
    return graphs.is_call(node, "transpose") and graphs.value(graphs.source(node)).is_contiguous()


def _copies(node: Node, order: _Order) -> bool:
    """Tells whether a node is a transpose, or the clone left where ExecuTorch has cancelled one before a reshape."""
    if not node.users or not _only_reorders(node) or graphs.is_call(node, "view"):
        return False
    # A program's inputs, state and outputs each need memory of their own.
    is_needed = order.root.op == "placeholder" or any(user.op == "output" for user in node.users)
    return graphs.is_call(node, "transpose") or not is_needed


def _is_private(node: Node) -> bool:
    """Tells whether a tensor has only one use, through any reordering since it was computed."""
    return len(node.users) == 1 and (not _only_reorders(node) or _is_private(graphs.source(node)))


def _operands(node: Node) -> list[Node]:
    """Lists the operands of a node that works in any order of axes, and none for any other node."""
    if not isinstance(graphs.value(node), Tensor) or not graphs.value(node).is_contiguous():
        return []
    shape = graphs.shape(node)
    if graphs.is_call(node, "pad"):
        return [graphs.source(node)] if len(shape) < 4 or shape[0] == 1 else []
    if graphs.is_call(node, "expand"):
        return [graphs.source(node)] if len(graphs.shape(graphs.source(node))) == len(shape) else []
    count = _ELEMENTWISE[origins.op_name(node)] if graphs.is_call(node, *_ELEMENTWISE) else 0
    tensors = [x for x in node.args if isinstance(x, Node)][:count]
    return tensors if all(graphs.shape(x) == shape for x in tensors) else []


class _Orders:
    """Tracks which tensors the graph has in which orders, up to the current node."""

    def __init__(self) -> None:
        self._holders: dict[_Order, Node] = {}

    def add(self, node: Node) -> None:
        is_plain = isinstance(graphs.value(node), Tensor) and graphs.value(node).is_contiguous()
        if is_plain and not self._holder(order := self.describe(node)):
            self._holders[order] = node

    def _holder(self, order: _Order) -> Node | None:
        holder = self._holders.get(order)
        return holder if holder and holder.users else None

    def describe(self, node: Node, permutation: Sequence[int] | None = None) -> _Order:
        """Gives the order of a node's result, or of that after a further transpose."""
        if not isinstance(graphs.value(node), Tensor):
            return _Order(node, ())
        long = [axis for axis, size in enumerate(graphs.shape(node)) if size > 1]
        if _only_reorders(node):
            root, axes = self.describe(graphs.source(node), graphs.arguments(node).get("perm"))
        else:
            root, axes = node, tuple(long)
        named = dict(zip(long, axes, strict=True))
        return _Order(root, tuple(named[axis] for axis in permutation or long if axis in named))

    def is_free(self, wanted: _Order, may_redo: bool) -> bool:
        if self._holder(wanted):
            return True
        operands, permutation = _operands(wanted.root), _permutation(wanted) if wanted.axes else None
        return bool(may_redo and operands) and all(
            self.is_free(self.describe(x, permutation), _is_private(x)) for x in operands
        )

    def make(self, build: Builder, wanted: _Order, shape: Sequence[int]) -> Node:
        if not (result := self._holder(wanted)):
            root, permutation = wanted.root, _permutation(wanted)

            def turned(values: Sequence[int]) -> list[int]:
                return [values[axis] for axis in permutation]

            again = Builder(build.node, like=root)
            made = {
                x: self.make(build, self.describe(x, permutation), turned(graphs.shape(x))) for x in _operands(root)
            }
            if graphs.is_call(root, "pad"):
                (source,), amounts = made.values(), ([0, 0, 0, *turned(x)][-4:] for x in padding.added_by(root))
                # Three axes have one order in memory, which the kernel cannot mistake.
                result = again(
                    root.target, calls.viewed(again, source, graphs.shape(source)[-3:]), *amounts, root.args[3]
                )
            elif graphs.is_call(root, "expand"):
                result = again(root.target, *made.values(), turned(graphs.shape(root)))
            else:
                result = again(root.target, *map_arg(root.args, lambda x: made.get(x, x)), **root.kwargs)
        return result if graphs.shape(result) == list(shape) else calls.viewed(build, result, shape)


def _permutation(order: _Order) -> list[int]:
    """Gives the permutation of all of the root's axes, with those of one element first."""
    return [*(axis for axis in range(len(graphs.shape(order.root))) if axis not in order.axes), *order.axes]
