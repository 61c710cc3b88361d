from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

from qpipe.facts.operators import MATRIX_PRODUCTS
from qpipe.fixes import Context, Fix, Repaired
from qpipe.worker.ir import detection, floats, graphs, pointwise
from qpipe.worker.ir.rewrite import Builder

aten = torch.ops.aten
_EXTREMES = ("amax", "amin", "max", "min")


class DetectionTail(Fix):
    """Decodes a detector's boxes and scores in float, and chooses among them in float.

    Coordinates in pixels and scores below 1 cannot share a scale, and the codes of a coordinate are too coarse for
    small boxes. So all that works element by element after the last layers runs in float on the CPU, as do the
    thresholds, the sorting and non-maximum suppression.
    """

    name = "detection-tail"
    satisfies = "cpu-fallback"
    float_builds = True

    def apply(self, module: GraphModule, context: Context) -> Iterator[Repaired]:
        if not (marks := detection.marks(module)):
            return
        yield Repaired(marks[0], "boxes and scores are decoded and chosen in float on the CPU")
        steps = {x for mark in marks for x in graphs.reachable(mark, lambda y: list(filter(_is_no_layer, y.users)))}
        floats.keep(kept := sorted({*steps, *_decoding(module, steps)}))
        for node in (x for x in kept if graphs.is_call(x, "sort", "argsort", "max", "min")):
            _simplify(node)


def _is_no_layer(node: Node) -> bool:
    return node.op == "call_function" and not graphs.is_call(node, *MATRIX_PRODUCTS)


def _simplify(node: Node) -> None:
    """Leaves only operators that every runtime has kernels for."""
    given, build = graphs.arguments(node), Builder(node)
    if graphs.is_call(node, "sort", "argsort"):
        size = graphs.shape(graphs.source(node))[given["dim"]]
        both = build.traced(lambda x: tuple(x.topk(size, given["dim"], given["descending"])), graphs.source(node))
        build.replace(both if graphs.is_call(node, "sort") else both[1])
    elif "dim" in given:
        reductions = (aten.amax, aten.argmax) if graphs.is_call(node, "max") else (aten.amin, aten.argmin)
        value, index = (x.default for x in reductions)
        source, axis, keeps = graphs.source(node), given["dim"], given["keepdim"]
        build.replace([build(value, source, [axis], keeps), build(index, source, axis, keeps)])


def _decoding(module: GraphModule, steps: set[Node]) -> set[Node]:
    """Finds the calls from the first arithmetic after the last layers on. Earlier moves are cheaper on codes."""
    fixed, tail = graphs.constants(module), set(steps)
    for node in reversed(graphs.calls(module)):
        is_light = graphs.moves_data(node) or pointwise.is_pointwise(node, ()) or graphs.is_call(node, *_EXTREMES)
        is_last = node.users and all(x in tail or x.op == "output" or not x.users for x in node.users)
        if (
            is_light
            and is_last
            and node not in fixed
            and not (graphs.writes_state(node) or tail.isdisjoint(node.users))
        ):
            tail.add(node)
    found: set[Node] = set()
    for node in sorted(tail - steps):
        if not graphs.moves_data(node) or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found
