"""Follows channels through a float graph, to find those that can be scaled without changing its results.

A layer gives each channel of its result a label. Labels pass through the operators for which `f(s * x) = s * f(x)` when
`s > 0`, and end at the layers that read them. Labels that meet, as in a residual sum, become one. A label that reaches
any other operator, or an output, becomes `FIXED`.
"""

from collections import Counter
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.worker.ir import graphs, patterns, products, sizes
from qpipe.worker.ir.origins import op_name
from qpipe.worker.ir.rewrite import Builder, Constants

FIXED = 0
_UNARY = ("relu", "leaky_relu", "prelu", "abs", "neg", "dropout", "feature_dropout", "assert_tensor_metadata")
_SUMS = ("add", "sub", "maximum", "minimum")
_REDUCTIONS = ("mean", "sum", "amax", "amin")
_POOLS = {f"{kind}_pool{n}d": n for kind in ("avg", "max", "adaptive_avg") for n in (1, 2, 3)}
_RESIZES = {"upsample_nearest1d": 1, "upsample_linear1d": 1, "upsample_nearest2d": 2, "upsample_bilinear2d": 2}
_PRODUCTS = {"matmul": 1, "bmm": 1, "scaled_dot_product_attention": 2}
"""A scale for each column of the operand at this position passes to the result."""


@dataclass(frozen=True)
class Factor:
    """Says that a constant argument is multiplied by the scales of some labels, or with a power of -1 divided."""

    call: Node
    argument: str
    labels: Tensor
    power: int = 1


class Channels:
    """Each tensor of labels broadcasts over its node's result, with a size of 1 on the axes where it does not vary."""

    def __init__(self, module: GraphModule, may_change: Callable[[Node], bool], through: Container[Node] = ()) -> None:
        """Labels also pass `through` some elementwise calls, for a pass that would make that true."""
        self.labels: dict[Node, Tensor] = {}
        self.factors: list[Factor] = []
        self.count = FIXED + 1
        self._constants, self._joined = Constants(module), list[tuple[Tensor, Tensor]]()
        self._reads = Counter(x.target for node in module.graph.nodes for x in node.all_input_nodes)
        for node in module.graph.nodes:
            if node in self._constants:
                continue
            found = self._follow(node) if _is_plain(node) and may_change(node) else None
            if found is None and node in through and _is_plain(node):
                found = self._of(graphs.source(node))
            if found is None:
                self._fix(node.all_input_nodes)
            else:
                self.labels[node] = found
        merged = components(self.count, self._joined)
        self.labels = {node: merged[x] for node, x in self.labels.items() if graphs.is_float(node) and merged[x].any()}
        self.factors = [replace(x, labels=merged[x.labels]) for x in self.factors]

    def rescale(self, scales: Tensor) -> None:
        """Changes the constants so that each channel is multiplied by the scale of its label."""
        for factor in self.factors:
            if (scales[factor.labels] != 1).any():
                scaled = self.value(factor) * scales[factor.labels] ** factor.power
                _set_argument(factor.call, factor.argument, Builder(factor.call).parameter(scaled))

    def value(self, factor: Factor) -> Tensor:
        constant: Tensor = self._constants[graphs.arguments(factor.call)[factor.argument]]
        return constant.detach()

    def _follow(self, node: Node) -> Tensor | None:
        name, source = op_name(node), graphs.source(node)
        if name in products.NAMES:
            return self._layer(node)
        if name in ("batch_norm", "group_norm", "layer_norm", "rms_norm"):
            return self._norm(node)
        if name == "embedding" and self._owns(node, "weight"):
            return self._scaled(node, self._new(graphs.shape(node)[-1]), "weight")
        if name in _SUMS:
            return self._sum(node)
        if name in ("mul", "div") and not node.kwargs:
            return self._product(node)
        if name in _PRODUCTS:
            operand: Any = node.args[_PRODUCTS[name]]
            return self._matrix_product(node, operand)
        if graphs.moves_data(node) and name != "dropout":
            return self._moved(node)
        self._fix(node.all_input_nodes[1:])
        if name in _UNARY or _clamps_about_zero(node):
            return self._of(source)
        if axes := (_POOLS | _RESIZES).get(name):
            return self._constant_along(source, range(-axes, 0))
        if name in _REDUCTIONS and (axes := graphs.arguments(node).get("dim")):
            labels = self._constant_along(source, axes)
            return labels if graphs.arguments(node)["keepdim"] else labels.squeeze(axes)
        return None

    def _layer(self, node: Node) -> Tensor | None:
        if not self._owns(node, "weight", "bias") or len(weight := graphs.shape(graphs.arguments(node)["weight"])) < 2:
            return None
        taps, groups, is_transposed = [1] * (len(weight) - 2), products.groups(node), products.output_axis(node)
        inputs = self._by_channel(graphs.source(node), -1 - len(taps))
        outputs = self._scaled(node, self._new(graphs.shape(node)[-1 - len(taps)]), "bias")
        rows, columns = (inputs, outputs) if is_transposed else (outputs, inputs)
        columns = columns.view(groups, -1).repeat_interleave(weight[0] // groups if groups > 1 else 1, 0)
        by_row, by_column = rows.view(-1, 1, *taps), columns.view(*columns.shape, *taps)
        self.factors += [
            Factor(node, "weight", by_column if is_transposed else by_row),
            Factor(node, "weight", by_row if is_transposed else by_column, -1),
        ]
        return outputs.view(-1, *taps)

    def _norm(self, node: Node) -> Tensor | None:
        given, source = graphs.arguments(node), graphs.source(node)
        if not given["weight"] or not self._owns(node, "weight", "bias"):
            return None
        is_affine = graphs.is_call(node, "batch_norm") and patterns.frozen_norm(node, self._constants)
        if is_affine and not patterns.takes_a_norm_in(source):
            inputs = self._by_channel(source, 1)
            self.factors += [Factor(node, "running_mean", inputs), Factor(node, "weight", inputs, -1)]
        else:
            self._fix([source])
        labels = self._scaled(node, self._new(*graphs.shape(given["weight"])), "weight", "bias")
        return labels if "normalized_shape" in given else labels.view(-1, *[1] * (len(graphs.shape(node)) - 2))

    def _sum(self, node: Node) -> Tensor | None:
        operands = list(graphs.arguments(node).items())[:2]
        if not all(isinstance(x, Node) and graphs.is_float(x) for _, x in operands):
            return None
        labels, *others = (self._of(x) for _, x in operands if x not in self._constants)
        self._joined += [(labels, other) for other in others]
        for name, operand in operands:
            if operand in self._constants:
                shape = graphs.shape(operand)
                if torch.broadcast_shapes(shape, labels.shape).numel() > torch.Size(shape).numel():
                    return None  # the constant would have to grow
                self._scaled(node, labels.reshape(labels.shape[-len(shape) :] if shape else ()), name)
        return labels

    def _product(self, node: Node) -> Tensor | None:
        """The scale passes through one operand, and the other, such as a gate, stays as it is."""
        operands = [x for x in node.args[: 1 if graphs.is_call(node, "div") else 2] if isinstance(x, Node)]
        if not operands or node.args[0] is node.args[1]:
            return None
        passing = max(operands, key=lambda x: (bool(self._of(x).any()), graphs.value(x).numel()))
        self._fix(x for x in node.all_input_nodes if x is not passing)
        return self._of(passing)

    def _matrix_product(self, node: Node, operand: Node) -> Tensor | None:
        given = graphs.arguments(node)
        if min(len(graphs.shape(x)) for x in (operand, graphs.source(node))) < 2 or given.get("enable_gqa"):
            return None
        if list(given.values()).count(operand) > 1:
            return None
        self._fix(x for x in node.all_input_nodes if x is not operand)
        return self._constant_along(operand, [-2])

    def _moved(self, node: Node) -> Tensor | None:
        """Moves the labels as the operator moves the values. One with several results leaves that to its `getitem`s."""
        given, source = graphs.arguments(node) if graphs.schema(node) else {}, graphs.source(node)
        if "pad" in given:
            axes = [-1 - at // 2 for at, amount in enumerate(given["pad"]) if amount]
            return None if given.get("value") else self._constant_along(source, axes)
        call = source if graphs.is_call(node, "getitem") else node
        if not self._only_moves(call):
            return None
        if not isinstance(graphs.value(node), Tensor):
            return torch.tensor(FIXED) if all(graphs.is_call(x, "getitem") for x in node.users) else None

        def labelled(operand: Node) -> Any:
            if graphs.is_float(operand):
                return self._of(operand).expand(graphs.shape(operand)).contiguous()
            return self._constants[operand]

        moved = graphs.evaluate(call, labelled)
        return _compact(moved if call is node else moved[node.args[1]])

    def _only_moves(self, call: Node) -> bool:
        """Tells whether a call moves labelled values, to places that are known ahead of time."""
        operands = call.all_input_nodes
        is_known = all(
            isinstance(graphs.value(x), Tensor) and (graphs.is_float(x) or x in self._constants) for x in operands
        )
        is_pure = graphs.moves_data(call) and not graphs.mutates(call) and not graphs.is_call(call, "as_strided")
        return _is_plain(call) and is_pure and is_known and any(self._of(x).any() for x in operands)

    def _of(self, node: Node) -> Tensor:
        labels, rank = self.labels.get(node, torch.tensor(FIXED)), graphs.value(node).dim()
        return labels.reshape([*[1] * (rank - labels.dim()), *labels.shape])

    def _new(self, *shape: int) -> Tensor:
        first, self.count = self.count, self.count + torch.Size(shape).numel()
        return torch.arange(first, self.count).view(shape)

    def _scaled(self, node: Node, labels: Tensor, *arguments: str) -> Tensor:
        self.factors += [Factor(node, name, labels) for name in arguments if graphs.arguments(node).get(name)]
        return labels

    def _owns(self, node: Node, *arguments: str) -> bool:
        """Tells whether these are constants that no other call reads, so that changing them makes no copy."""
        given = filter(None, map(graphs.arguments(node).get, arguments))
        sources = (x for operand in given for x in graphs.reachable(operand, lambda x: x.all_input_nodes))
        return all(x in self._constants and (x.op != "get_attr" or self._reads[x.target] == 1) for x in sources)

    def _fix(self, nodes: Iterable[Node]) -> None:
        for node in filter(self.labels.__contains__, nodes):
            self._joined.append((self.labels[node], torch.tensor(FIXED)))
            if isinstance(graphs.value(node), list | tuple):  # whose labels are still its operands'
                self._fix(node.all_input_nodes)

    def _constant_along(self, node: Node, axes: Iterable[int]) -> Tensor:
        labels = first = self._of(node)
        for axis in axes:
            first = first.narrow(axis, 0, 1)
        self._joined.append((labels, first))
        return first

    def _by_channel(self, node: Node, axis: int) -> Tensor:
        """Gives one label for each position along an axis."""
        shape = graphs.shape(node)
        others = (x for x in range(len(shape)) if x != axis % len(shape))
        return self._constant_along(node, others).flatten().expand(shape[axis]).contiguous()


def components(count: int, pairs: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    """Gives each number below `count` the least one that some pairs connect it to."""
    edges = [torch.stack(torch.broadcast_tensors(*pair)).view(2, -1) for pair in pairs]
    ends = torch.cat([torch.zeros(2, 0, dtype=torch.int64), *edges], 1)
    least = torch.arange(count)
    while not torch.equal(*(seen := least[ends])):
        least = least.scatter_reduce(0, seen.amax(0), seen.amin(0), "amin")
        while not torch.equal(least, least[least]):
            least = least[least]
    return least


def _set_argument(call: Node, name: str, value: Node) -> None:
    if name in call.kwargs:
        call.update_kwarg(name, value)
    else:
        call.update_arg(list(graphs.arguments(call)).index(name), value)


def _is_plain(node: Node) -> bool:
    """Tells whether a node is a call on tensors of fixed sizes that leaves the state alone."""
    if node.op != "call_function" or not node.all_input_nodes or graphs.writes_state(node):
        return False
    values = [graphs.value(x) for x in (node, *node.all_input_nodes)]
    is_sized = all(isinstance(x, Tensor | list | tuple) and sizes.is_fixed(x) for x in values if x is not None)
    is_call = graphs.schema(node) or graphs.is_call(node, "getitem")
    return bool(is_call) and is_sized and (graphs.is_float(node) or graphs.is_call(node, "assert_tensor_metadata"))


def _clamps_about_zero(node: Node) -> bool:
    """A scale passes such a clamp as long as it takes no value beyond the bound, which the range would clip anyway."""
    low, high = graphs.clamp_bounds(node) or (1, 1)
    return high > 0 and low in (0, -high)


def _compact(labels: Tensor) -> Tensor:
    for axis in range(labels.dim()):
        if labels.shape[axis] > 1 and (labels == (first := labels.narrow(axis, 0, 1))).all():
            labels = first
    return labels.clone()
