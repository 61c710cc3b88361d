"""Gives one scale and zero point to a value that a call gives and a later call takes."""

from collections.abc import Iterable
from typing import Any

from torch.fx import GraphModule, Node

from qpipe.worker.ir import graphs
from qpipe.worker.ir.state import StateBuffer
from qpipe.worker.quantize import observers, ranges


def places(state: StateBuffer) -> list[Node]:
    """Finds the observers' calls that are nearest to a state, past any moves in float."""

    def after(node: Node) -> list[Node]:
        return list(node.users) if node in state.reads or _only_moves(node) else []

    def before(node: Node) -> list[Node]:
        return [graphs.source(node)] if _only_moves(node) else []

    readers = (x for read in state.reads for x in graphs.reachable(read, after))
    makers = (x for value in state.values for x in graphs.reachable(value, before))
    return [node for node in dict.fromkeys((*readers, *makers)) if node.op == "call_module"]


def _only_moves(node: Node) -> bool:
    return graphs.moves_data(node) and len(node.all_input_nodes) == 1 and not graphs.mutates(node)


def share_ranges(calibrated: GraphModule, states: Iterable[StateBuffer]) -> list[StateBuffer]:
    """Shares each state's range, and lists the states that this changed. Two that meet in an observer get one range."""
    choosing, groups = set(ranges.choosing(calibrated)), list[tuple[list[StateBuffer], list[Any]]]()
    for state in states:
        own = [x for place in places(state) if (x := calibrated.get_submodule(str(place.target))) in choosing]
        met = [group for group in groups if set(own).intersection(group[1])]
        groups = [group for group in groups if not set(own).intersection(group[1])]
        earlier, theirs = [x for members, _ in met for x in members], [x for _, group in met for x in group]
        groups.append(([*earlier, state], [*theirs, *own]))
    return [state for members, group in groups if _share(list(dict.fromkeys(group))) for state in members]


def _share(group: list[Any]) -> bool:
    """Chooses the range that covers them all. A fixed one cannot change, so it has to cover the others as it is."""
    if len({(x.dtype, x.quant_min, x.quant_max) for x in group}) != 1:
        return False
    chosen = {observer: observer.calculate_qparams() for observer in group}
    spans = {x: _span(x, *chosen[x]) for x in group}
    fixed, free = ([x for x in group if observers.is_calibrated(x) == wanted] for wanted in (False, True))
    if len(set(spans.values())) == 1 or len({spans[x] for x in fixed}) > 1 or not free:
        return False
    if not fixed:
        ranges.choose(free[0], min(low for low, _ in spans.values()), max(high for _, high in spans.values()))
    elif not all(_has_seen_only(x, *spans[fixed[0]]) for x in free):
        return False
    shared = (fixed or free)[0].calculate_qparams()
    for observer in free:
        ranges.pin(observer, *shared)
    return True


def _span(observer: Any, scale: Any, zero_point: Any) -> tuple[float, float]:
    low, high = (float((code - zero_point) * scale) for code in (observer.quant_min, observer.quant_max))
    return low, high


def _has_seen_only(observer: Any, low: float, high: float) -> bool:
    step = (high - low) / (observer.quant_max - observer.quant_min)
    return bool(low - step <= observer.min_val and observer.max_val <= high + step)
