"""Defines the operators of a detector's last steps, and finds those steps in a graph."""

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.worker.ir import custom


@custom.operator(like=lambda boxes, scores, threshold, limit, *_: boxes.new_empty(limit, dtype=torch.int32))
def nms(
    boxes: Tensor,
    scores: Tensor,
    threshold: float,
    limit: int,
    valid: Tensor | None = None,
    classes: Tensor | None = None,
) -> Tensor:
    """Gives the places of the boxes that non-maximum suppression keeps, best first, and then -1 up to `limit`.

    Only `valid` boxes take part, and only those of one class suppress each other. The arithmetic is torchvision's.
    """
    order = scores.argsort(descending=True, stable=True)
    order = order if valid is None else order[valid[order]]
    areas, kept = (boxes[:, 2:] - boxes[:, :2]).prod(1), torch.full([limit], -1, dtype=torch.int32)
    for at in range(limit):
        if not len(order):
            break
        kept[at], best, order = order[0], order[0], order[1:]
        sides = boxes[order, 2:].minimum(boxes[best, 2:]) - boxes[order, :2].maximum(boxes[best, :2])
        shared = sides.clamp(min=0).prod(1)
        is_suppressed = (shared / (areas[best] + areas[order] - shared)).double() > threshold
        order = order[~(is_suppressed if classes is None else is_suppressed & (classes[order] == classes[best]))]
    return kept


@custom.operator(like=torch.empty_like)
def candidates(x: Tensor) -> Tensor:
    """Marks the boxes or the scores that detections are chosen from, so that every version of a graph shows them."""
    return x.clone()


def marks(module: GraphModule) -> list[Node]:
    return list(module.graph.find_nodes(op="call_function", target=candidates))


def chosen(module: GraphModule) -> set[Node]:
    """Finds all that is computed from the candidates."""
    found = set(marks(module))
    for node in module.graph.nodes if found else ():
        if node.op != "output" and not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def unmark(module: GraphModule) -> bool:
    """Removes the marks, and tells whether there were any."""
    for mark in (found := marks(module)):
        mark.replace_all_uses_with(mark.all_input_nodes[0])
        module.graph.erase_node(mark)
    module.recompile()
    return bool(found)
