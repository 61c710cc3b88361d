"""Lets a detector be exported, and finds the outputs that are its detections."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import TorchDispatchMode

from qpipe.facts.model import DetectionTable
from qpipe.facts.operators import MATRIX_PRODUCTS
from qpipe.worker.ir import detection, graphs, origins, patterns
from qpipe.worker.ir.rewrite import Builder

aten = torch.ops.aten
_ORDERINGS = ("nms", "topk", "sort", "argsort")
_PICKS = ("index", "index_select", "gather", "take_along_dim")
_BOX, _WIDEST_WITHOUT_NMS = 4, 7
"""Without non-maximum suppression, a wider row is taken for features."""


@torch.library.custom_op("qpipe::batched_nms", mutates_args=())
def _batched_nms(boxes: Tensor, scores: Tensor, threshold: float, classes: Tensor) -> Tensor:
    kept = torch.cat([at[torch.ops.torchvision.nms(boxes[at], scores[at], threshold)] for at in _by_class(classes)])
    kept = kept.sort()[0]
    return kept[scores[kept].argsort(descending=True, stable=True)]


_batched_nms.register_fake(
    lambda boxes, *_: boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)
)


def _by_class(classes: Tensor) -> list[Tensor]:
    return [(classes == x).nonzero()[:, 0] for x in classes.unique()] or [classes.long()]


def _replacement(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Any:
    return torch.ops.qpipe.batched_nms(boxes, scores, iou_threshold, idxs)


@contextmanager
def exportable() -> Iterator[None]:
    """Makes torchvision's `batched_nms` one operator. Its own code branches on the number of boxes."""
    if not (boxes := sys.modules.get("torchvision.ops.boxes")):
        yield
        return
    # The model may have imported the function by name, so it is the code that has to change.
    original, boxes.batched_nms.__code__ = boxes.batched_nms.__code__, _replacement.__code__
    try:
        yield
    finally:
        boxes.batched_nms.__code__ = original


class StableOrder(TorchDispatchMode):
    """Puts equal values in the order of their places, which PyTorch leaves open, and which padding would change."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in (aten.topk.default, aten.sort.default, aten.sort.stable):
            return function(*args, **kwargs or {})
        given = {x.name: x.default_value for x in function._schema.arguments} | (kwargs or {})
        given |= dict(zip(given, args, strict=False))
        results = given["self"].sort(
            dim=given["dim"], descending=given.get("largest", given.get("descending")), stable=True
        )
        return tuple(x.narrow(given["dim"], 0, given["k"]).contiguous() if "k" in given else x for x in results)


def mark(module: GraphModule) -> None:
    """Marks the candidates of each table of detections."""
    steps, fixed = _last_steps(module), graphs.constants(module)
    for table in _tables(module, steps):
        own = {x for at in table.outputs for x in _steps_behind(graphs.outputs(module)[at], steps)}
        for source in sorted({x for node in own for x in node.all_input_nodes} - own - fixed):
            if graphs.is_float(source) and source.target is not detection.candidates:
                users = sorted(own.intersection(source.users))
                marked = Builder(users[0], like=source)(detection.candidates, source)
                for user in users:
                    user.replace_input_with(source, marked)


def tables(module: GraphModule) -> list[DetectionTable]:
    return _tables(module, detection.chosen(module))


def _last_steps(module: GraphModule) -> set[Node]:
    """Finds the choices that no layer follows, and all that is computed from them."""

    def before(node: Node) -> list[Node]:
        return [] if graphs.is_call(node, *MATRIX_PRODUCTS) else node.all_input_nodes

    tail, fixed, steps = (
        set(graphs.reachable(module.graph.output_node(), before)),
        graphs.constants(module),
        set[Node](),
    )
    for node in (
        x for x in graphs.calls(module) if x in tail and x not in fixed and not graphs.is_call(x, *MATRIX_PRODUCTS)
    ):
        is_choice = (
            not graphs.is_float(node)
            or graphs.is_call(node, *_ORDERINGS)
            or (graphs.is_call(node, "max", "min") and patterns.gives_indices(node))
        )
        if (is_choice and any(map(graphs.is_float, node.all_input_nodes))) or not steps.isdisjoint(
            node.all_input_nodes
        ):
            steps.add(node)
    return steps


def _tables(module: GraphModule, steps: set[Node]) -> list[DetectionTable]:
    """Groups the outputs that have a row for each box which some ordering has picked."""
    outputs, found = graphs.outputs(module), list[DetectionTable]()
    behind = [_steps_behind(output, steps) for output in outputs]
    orderings = [{x for x in own if graphs.is_call(x, *_ORDERINGS)} for own in behind]
    for at, boxes in enumerate(outputs):
        if _holds_boxes(boxes, behind[at]) and not any(at in table.outputs for table in found):
            rows = graphs.shape(boxes)[:-1]
            related = [x for x in range(len(outputs)) if x != at and orderings[x] & orderings[at]]
            columns = [x for x in related if orderings[x] >= orderings[at] and _has_rows(outputs[x], rows)]
            counts = (x for x in related if x not in columns and _is_count(outputs[x], rows))
            found.append(DetectionTable(outputs=[at, *columns], count=next(counts, None)))
    return found


def _steps_behind(output: Node, steps: set[Node]) -> set[Node]:
    return steps.intersection(graphs.reachable(output, lambda x: [y for y in x.all_input_nodes if y in steps]))


def _holds_boxes(output: Node, steps: set[Node]) -> bool:
    names, shape = set(map(origins.op_name, steps)), graphs.shape(output)
    if not (graphs.is_float(output) and len(shape) > 1 and names & {*_ORDERINGS} and names & {*_PICKS}):
        return False
    return shape[-1] >= _BOX and ("nms" in names or shape[-1] <= _WIDEST_WITHOUT_NMS)


def _has_rows(output: Node, rows: list[int]) -> bool:
    return rows in (graphs.shape(output), graphs.shape(output)[:-1])


def _is_count(output: Node, rows: list[int]) -> bool:
    source = output
    while graphs.moves_data(source) or graphs.is_call(source, "to"):
        source = graphs.source(source)
    return graphs.is_call(source, "sum") and math.prod(graphs.shape(output)) == math.prod(rows[:-1])
