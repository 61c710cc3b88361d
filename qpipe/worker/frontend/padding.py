"""Gives a fixed size to each tensor whose size depends on the data, as after a threshold or non-maximum suppression.

Such a tensor keeps room for all the rows that it could have, and a mask says which of them it has. So a threshold moves
no data. MaskedRows are packed to the front only where their positions matter.
"""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn import functional
from torch.utils import _pytree as pytree

from qpipe.errors import StageError
from qpipe.worker.frontend.padded import Count, MaskedRows, Padded, Padder, varying_axes
from qpipe.worker.ir import detection, graphs, origins, patterns, pointwise, state
from qpipe.worker.ir.rewrite import Builder

aten = torch.ops.aten
_ASSERTIONS = ("assert_scalar", "sym_constrain_range_for_size", "sym_constrain_range", "assert_tensor_metadata")
_NEUTRAL = {"amax": -math.inf, "max": -math.inf, "amin": math.inf, "min": math.inf, "sum": 0, "any": False, "all": True}
_FILLED = ("zeros", "ones", "full", "empty", "new_zeros", "new_ones", "new_full", "new_empty", "arange")
_RESHAPES = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
_OTHER_MOVES = ("alias", "clone", "constant_pad_nd", "contiguous", "detach", "index", "mT", "numpy_T", "pad", "t")
_ON_COUNTS: dict[Any, tuple[Callable[..., Any], Callable[..., Tensor]]] = {
    **{x: (x, x) for x in (operator.add, operator.sub, operator.mul)},
    torch.sym_min: (min, torch.minimum),
    torch.sym_max: (max, torch.maximum),
}


@dataclass(frozen=True)
class PaddedOutputs:
    """Says what has become of a graph's outputs."""

    axes: dict[int, tuple[int, int]]
    """These outputs are padded along an axis, to a size."""
    counted: list[int]
    """After the graph's own outputs comes the count of each of these."""

    def of(self, results: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Does the same to the results of the module."""
        padded = list(results)
        for at, (axis, size) in self.axes.items():
            padded[at] = functional.pad(
                padded[at], [0, 0] * (padded[at].dim() - 1 - axis) + [0, size - padded[at].shape[axis]]
            )
        return *padded, *(torch.tensor([results[at].shape[self.axes[at][0]]], dtype=torch.int32) for at in self.counted)


def pad_all(module: GraphModule) -> PaddedOutputs | None:
    """Gives None if no size depends on the data."""
    if not any(map(_varies, module.graph.nodes)):
        return None
    if _loses_writes(module):
        state.functionalize(module)
    for node in graphs.calls(module, *_ASSERTIONS):
        module.graph.erase_node(node)
    graphs.set_outputs(module, [x for x in graphs.outputs(module) if isinstance(graphs.value(x), Tensor)])
    module.graph.eliminate_dead_code()
    rewriter = _Rewriter()
    for node in graphs.calls(module):
        if _varies(node) or any(x in rewriter.values for x in node.all_input_nodes):
            rewriter.rewrite(node)
    outputs = rewriter.finish(module)
    for node in reversed(rewriter.done):
        module.graph.erase_node(node)
    module.graph.eliminate_dead_code()
    return outputs


def _varies(node: Node) -> bool:
    return any(map(varying_axes, pytree.tree_leaves(graphs.value(node))))


def _loses_writes(module: GraphModule) -> bool:
    """A view of varying size, or at a varying index, becomes a copy, which a write in place would miss."""
    writes = list(filter(graphs.mutates, graphs.calls(module)))
    picks = [x for x in graphs.calls(module, "select") if not _varies(x)]
    return bool(writes) and any(_varies(x) for node in (*writes, *picks) for x in node.all_input_nodes)


class _Unsupported(Exception):
    """The call mixes the rows in a way that padding would change."""


class _Rewriter(Padder):
    def __init__(self) -> None:
        super().__init__()
        self.values: dict[Node, Any] = {}
        """This has the `Padded` or the `Count` that stands for a node, or a list of them."""
        self.done: list[Node] = []

    def rewrite(self, node: Node) -> None:
        self.build, self.node = Builder(node), node
        try:
            result = self._result(pytree.tree_map_only(Node, lambda x: self.values.get(x, x), self._arguments(node)))
        except _Unsupported:
            raise StageError(
                f"{origins.op_name(node)} is not supported on a size that depends on the data",
                hint="choose a fixed number of rows with topk, or end the program before it with model.until",
                call=origins.call_of(node),
            ) from None
        if isinstance(result, Padded) and not _varies(node):  # its parts add up to a fixed size
            result = self.packed(result, graphs.shape(node)[result.axis]).data
        if isinstance(result, Node):
            node.replace_all_uses_with(result)
        else:
            self.values[node] = result
        self.done.append(node)

    def finish(self, module: GraphModule) -> PaddedOutputs:
        results, axes, counted = graphs.outputs(module), {}, dict[MaskedRows, int]()
        for at, node in enumerate(results):
            if node in self.values:
                self.build = Builder(module.graph.output_node(), like=node)
                value = self.packed(self.plain(self.values[node]))
                results[at], axes[at] = self.filled(value, 0), (value.axis, value.rows.size)
                counted.setdefault(value.rows, at)
        counts = [self.call(lambda x: x.reshape(1), self.count(rows).value) for rows in counted]
        end = module.graph.output_node()
        end.args = (results[0] if isinstance(end.args[0], Node) and not counts else (*results, *counts),)
        return PaddedOutputs(axes, list(counted.values()))

    @staticmethod
    def _arguments(node: Node) -> dict[Any, Any]:
        return graphs.arguments(node) if graphs.schema(node) else dict(enumerate(node.args))

    def _result(self, given: dict[Any, Any]) -> Any:
        """A method `_on_<operator>` takes the call's arguments. It gives None if the call leaves the rows alone."""
        name, arguments = origins.op_name(self.node), list(given.values())
        if self.node.target is operator.getitem:
            return arguments[0][arguments[1]]
        if self.node.target in _ON_COUNTS:
            return self.combined(*_ON_COUNTS[self.node.target], *arguments)
        rule = getattr(self, f"_on_{name}", None) or (self._on_reduction if name in _NEUTRAL else None)
        return (rule and rule(*arguments)) or self._row_by_row(given)

    def _on_sym_size(self, x: Padded, _: int) -> Count:
        return self.count(x.rows)

    def _on_item(self, x: Node) -> Count:
        if graphs.is_float(x):
            raise _Unsupported
        return Count(self.call(lambda x: x.reshape(()).int(), x))

    _on_local_scalar_dense = _on_item

    def _on_scalar_tensor(self, count: Count, *_: Any) -> Any:
        return self.call(lambda x: x.to(graphs.value(self.node).dtype), count.value)

    def _on_full(self, shape: list[Any], value: Any, *_: Any) -> Any:
        if not isinstance(value, Count):
            return None
        if _varies(self.node):
            raise _Unsupported
        return self.call(lambda x: x.to(graphs.value(self.node).dtype).expand(shape).clone(), value.value)

    def _on_nms(self, boxes: Any, scores: Any, threshold: float, classes: Any = None) -> Padded:
        rows, (boxes, scores, classes) = self.aligned([boxes, scores, classes])
        limit = min(graphs.shape(scores)[0], max(map(_rows_used, self.node.users)))
        classes = classes and self.call(lambda x: x.int(), classes)
        kept = self.build(detection.nms, boxes, scores, float(threshold), limit, rows and rows.valid, classes)
        places, valid = self.call(lambda x: (x.clamp(min=0).long(), x >= 0), kept)
        return Padded(places, 0, MaskedRows(valid, is_packed=True), rows, is_in_range=True)

    _on_batched_nms = _on_nms

    def _on_nonzero(self, mask: Padded | Node) -> Padded:
        if isinstance(mask, Padded) and len(graphs.shape(mask.data)) > 1:
            mask = self.filled(self.packed(mask), 0)
        among, shape = _rows(mask), graphs.shape(_data(mask))
        places = torch.stack(torch.unravel_index(torch.arange(math.prod(shape)), shape), 1)
        return Padded(self.build.constant(places), 0, self.masked(among, _data(mask)), among)

    def _on_nonzero_numpy(self, mask: Any) -> list[Padded]:
        places = self._on_nonzero(mask)
        columns = graphs.attribute(self.build.module, places.data).unbind(1)
        return [replace(places, data=self.build.constant(x)) for x in columns]

    def _on_where(self, mask: Any, *choices: Any) -> list[Padded] | None:
        return None if choices else self._on_nonzero_numpy(mask)

    def _on_masked_select(self, x: Any, mask: Any) -> Any:
        return self._on_index(x, [mask])

    def _on_index_select(self, x: Any, axis: int, index: Any) -> Any:
        return self._on_index(x, [*[None] * (axis % len(graphs.shape(self.node))), index])

    def _on_select(self, x: Any, axis: int, index: Any) -> Any:
        """An index of no axes, as in `table[position]`, is exported as a number."""
        if not isinstance(index, Count):
            return None
        if isinstance(x, Padded):
            raise _Unsupported
        before = (slice(None),) * (axis % len(graphs.shape(x)))
        return self.call(lambda y, at: y[*before, at.reshape(1)].squeeze(len(before)), x, index.value)

    def _on_select_scatter(self, base: Any, x: Any, axis: int, index: Any) -> Any:
        if not isinstance(index, Count):
            return None
        if isinstance(base, Padded):
            raise _Unsupported
        axis %= len(graphs.shape(base))
        at = self.call(lambda at: at.reshape(1).long(), index.value)
        return self.build(
            aten.index_put.default, base, [*[None] * axis, at], self.build(aten.unsqueeze.default, x, axis)
        )

    def _on_index(self, x: Padded | Node, indices: list[Any]) -> Any:
        used = [at for at, index in enumerate(indices) if index]
        if graphs.value(_data(indices[axis := used[0]])).dtype == torch.bool:
            return self._by_mask(x, axis, indices[axis:])
        if isinstance(x, Padded) and x.axis not in used:
            return None
        if isinstance(x, Padded) and _among(indices[x.axis]) is not x.rows:
            x = self.packed(x)
        # Indices of the very rows that `x` has need no renumbering.
        indices = [_as_numbers(index) if _among(index) is _rows(x) else index for index in indices]
        rows, places = self.aligned(indices)
        if used == [axis] and isinstance(only := indices[axis], Padded) and only.is_in_range and not only.among:
            result = self.build(aten.index_select.default, _data(x), axis, places[axis])
        else:
            places = [index and self.filled(Padded(index, 0, rows), 0) for index in places] if rows else places
            result = self.build(aten.index.Tensor, _data(x), places)
        if rows:
            return Padded(result, self._axis(), rows, _among(x))
        return self.renumbered(result, among) if (among := _among(x)) else result

    def _by_mask(self, x: Padded | Node, axis: int, masks: list[Any]) -> Padded:
        if any(masks[1:]) or (isinstance(x, Padded) and x.axis != axis):
            raise _Unsupported
        if isinstance(x, Padded) and _rows(masks[0]) is not x.rows:
            x = self.packed(x)
        rows, (data, mask) = self.aligned([_as_numbers(x), masks[0]])
        if (rank := len(graphs.shape(mask))) > 1:
            if rows:
                raise _Unsupported
            data = self.call(lambda y: y.flatten(axis, axis + rank - 1), data)
        return Padded(data, axis, self.masked(rows, mask), _among(x))

    def _on_slice(self, given: Padded | Node, axis: int, start: Any, end: Any, step: int) -> Padded | None:
        axis %= len(graphs.shape(self.node))
        x = given if isinstance(given, Padded) else self.whole(given, axis)
        if x.axis != axis:
            return None
        if start or step != 1 or (isinstance(end, int) and end < 0):
            raise _Unsupported
        if not isinstance(end, Count):
            return self.packed(x, end) if end is not None and end < x.rows.size else x
        x = self.packed(x, min(end.greatest, x.rows.size))
        return replace(x, rows=self.first(end, x.rows))

    def _on_topk(self, x: Any, count: Any, axis: int, is_largest: bool, *_: Any) -> list[Padded] | None:
        axis %= len(graphs.shape(_data(x)))
        x = x if isinstance(x, Padded) else self.whole(x, axis)
        if axis != x.axis:
            return None
        if len(graphs.shape(x.data)) > 1 or not graphs.is_float(x.data):
            raise _Unsupported
        size = min(count.greatest if isinstance(count, Count) else count, x.rows.size)
        keys = self.filled(x, -math.inf if is_largest else math.inf)
        values, places = self.call(lambda y: tuple(y.topk(size, largest=is_largest)), keys)
        rows = MaskedRows(self.call(lambda valid, at: valid[at], x.rows.valid, places), is_packed=True)
        rows = self.first(count, rows) if isinstance(count, Count) else rows
        return [Padded(values, 0, rows), Padded(places, 0, rows, x.rows, is_in_range=True)]

    def _on_sort(self, x: Padded, *_: Any) -> list[Padded] | None:
        given = graphs.arguments(self.node)
        return self._on_topk(x, x.rows.size, given["dim"], given["descending"])

    def _on_argsort(self, x: Padded, *_: Any) -> Padded | None:
        return both[1] if (both := self._on_sort(x)) else None

    def _on_cat(self, parts: list[Any], axis: int) -> Padded | None:
        axis %= len(graphs.shape(self.node))
        if next(x for x in parts if isinstance(x, Padded)).axis != axis:
            return None
        parts = [self.plain(x) if isinstance(x, Padded) else self.whole(x, axis) for x in parts]
        joined = self.call(
            lambda xs, masks: (torch.cat(xs, axis), torch.cat(masks)),
            [x.data for x in parts],
            [x.rows.valid for x in parts],
        )
        return Padded(joined[0], axis, MaskedRows(joined[1], is_packed=False))

    def _on_pad(self, x: Any, amounts: list[Any], *others: Any) -> Node | None:
        at = 2 * (len(graphs.shape(self.node)) - 1 - x.axis) if isinstance(x, Padded) else len(amounts)
        if not any(amounts[at : at + 2]):
            return None
        is_at_the_end = not (any(amounts[: at + 1]) or any(amounts[at + 2 :]))
        if _varies(self.node) or not is_at_the_end or not patterns.is_constant_pad(self.node):
            raise _Unsupported
        return self.filled(self.packed(self.plain(x), graphs.shape(self.node)[x.axis]), others[-1] or 0)

    _on_constant_pad_nd = _on_pad

    def _on_slice_scatter(self, base: Any, x: Any, axis: int, start: Any, _: Any, step: int) -> Node | None:
        if isinstance(base, Padded):
            return None
        if start or step != 1 or x.axis != axis % len(graphs.shape(base)):
            raise _Unsupported
        return self.filled(self.packed(self.plain(x), graphs.shape(base)[axis]), base)

    def _on_copy(self, like: Padded, x: Any, *_: Any) -> Padded | None:
        is_alike = isinstance(x, Padded) and graphs.shape(x.data)[1:] == graphs.shape(like.data)[1:] and x.axis == 0
        return x if is_alike and graphs.value(x.data).dtype == graphs.value(like.data).dtype else None

    def _on_reduction(self, x: Any, *others: Any) -> Node | None:
        if _varies(self.node):
            return None
        neutral, dtype = _NEUTRAL[origins.op_name(self.node)], graphs.value(x.data).dtype
        if not isinstance(graphs.value(self.node), Tensor):
            raise _Unsupported
        if math.isinf(neutral) and not dtype.is_floating_point:
            neutral = int(math.copysign(torch.iinfo(torch.int32).max, neutral))
        return self.build(
            self.node.target, self.filled(self.plain(x), neutral), *self.node.args[1:], **self.node.kwargs
        )

    def _axis(self) -> int:
        axes = {tuple(varying_axes(x)) for x in pytree.tree_leaves(graphs.value(self.node))}
        if len(axes) != 1 or len(own := axes.pop()) != 1:
            raise _Unsupported
        return own[0]

    def _row_by_row(self, given: dict[Any, Any]) -> Any:
        """Makes the same call on all the rows, if it computes each by itself."""
        node, (leaves, structure) = self.node, pytree.tree_flatten(given)
        padded, counts = [x for x in leaves if isinstance(x, Padded)], [x for x in leaves if isinstance(x, Count)]
        if pointwise.is_pointwise(node, ()):
            leaves = [x.value if isinstance(x, Count) else x for x in leaves]
            if not padded:  # the operator's variant for numbers takes no tensor
                return self.call(node.target.overloadpacket, *leaves[:2])  # type: ignore[union-attr]
        elif not _is_by_rows(node, given, padded):
            raise _Unsupported
        among = padded[0].among if graphs.moves_data(node) and len(padded) == 1 else None
        rows, leaves = self.aligned(list(map(_as_numbers, leaves)) if among else leaves)
        rows = rows or self._rows_of(counts[0])
        among = rows if graphs.is_call(node, "arange") and not rows.is_packed else among
        given = pytree.tree_unflatten([rows.size if isinstance(x, Count) else x for x in leaves], structure)
        result = self.call(functools.partial(graphs.call_by_name, node), given)
        return pytree.tree_map(lambda x: Padded(x, self._axis(), rows, among), result)

    def _rows_of(self, count: Count) -> MaskedRows:
        if math.isinf(count.greatest):
            raise _Unsupported
        return count.rows or self.first(
            count, self.whole(self.build.constant(torch.zeros(int(count.greatest))), 0).rows
        )


def _data(x: Padded | Node) -> Node:
    return x.data if isinstance(x, Padded) else x


def _rows(x: object) -> MaskedRows | None:
    return x.rows if isinstance(x, Padded) else None


def _among(x: object) -> MaskedRows | None:
    return x.among if isinstance(x, Padded) else None


def _as_numbers(x: Any) -> Any:
    """Keeps indices from being renumbered."""
    return replace(x, among=None) if isinstance(x, Padded) else x


def _rows_used(user: Node) -> float:
    """Tells how many of a tensor's first rows a call needs."""
    if graphs.is_call(user, "sym_size"):
        return max(map(_rows_used, user.users))
    ends = (
        [graphs.arguments(user)["end"]]
        if graphs.is_call(user, "slice")
        else user.args
        if user.target is torch.sym_min
        else []
    )
    return next((x for x in ends if isinstance(x, int) and x > 0), math.inf)


def _is_by_rows(node: Node, given: dict[Any, Any], padded: list[Padded]) -> bool:
    if not graphs.schema(node) or not _varies(node):
        return False
    if graphs.is_call(node, *_FILLED, "empty_like", "linear", "copy", "expand", "permute", "transpose", "stack"):
        return not graphs.is_call(node, "arange") or "start" not in given
    if not padded:
        return False
    x, result = padded[0], pytree.tree_leaves(graphs.value(node))[0]
    before, axis = graphs.value(graphs.source(node)).shape, varying_axes(result)[0]
    if graphs.is_call(node, *_RESHAPES):
        is_as_many = str(before[x.axis]) == str(result.shape[axis])
        return is_as_many and math.prod(before[: x.axis]) == math.prod(result.shape[:axis])
    if not (axes := [x for x in pytree.tree_leaves(given.get("dim", given.get("dims"))) if x is not None]):
        return graphs.is_call(node, *_OTHER_MOVES)
    return x.axis not in [named % len(graphs.shape(x.data)) for named in axes]
