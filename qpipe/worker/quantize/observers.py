"""Works on the prepared graph, in which each tensor to be quantized passes through an observer."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import HistogramObserver, MinMaxObserver, PerChannelMinMaxObserver

from qpipe.worker.ir import eager, graphs

_CODED_PORTS = "qpipe_coded_ports"
_BOUNDS = "qpipe_bounds"


def groups(module: GraphModule) -> dict[Any, list[Node]]:
    """Maps each observer to all the places that share it, and so will share one scale."""
    found: dict[Any, list[Node]] = {}
    for node in module.graph.nodes:
        if node.op == "call_module":
            found.setdefault(module.get_submodule(node.target), []).append(node)
    return found


def is_calibrated(observer: Any) -> bool:
    """Tells whether an observer is neither fixed, nor derived from others, nor per channel."""
    return isinstance(observer, HistogramObserver | MinMaxObserver)


def like(module: GraphModule) -> Any:
    """Makes a new observer of the kind that the graph's other 8-bit activations have."""
    affine = (x for x in groups(module) if is_calibrated(x) and x.qscheme == torch.per_tensor_affine)
    if (model := next((x for x in affine if x.dtype == torch.int8), None)) is None:
        return HistogramObserver(dtype=torch.int8)
    return type(model)(dtype=model.dtype, quant_min=model.quant_min, quant_max=model.quant_max, eps=float(model.eps))


def bypassed(module: GraphModule) -> GraphModule:
    """Takes the observers out of a copy of the graph, so that running it leaves them as they are."""
    for places in groups(module).values():
        for place in places:
            bypass(place)
    module.recompile()
    return module


def bypass(place: Node) -> None:
    place.replace_all_uses_with(graphs.source(place))
    place.graph.erase_node(place)


def mark_coded_ports(module: GraphModule, coded: Sequence[bool]) -> None:
    """Notes the ports whose scales firmware will see. `coded` goes through the inputs, and then the outputs."""
    module.meta[_CODED_PORTS] = list(coded)


def at_coded_ports(module: GraphModule) -> set[Node]:
    """Finds what reads such an input, and what gives such an output. Passes leave their scales as they are."""
    first = [list(node.users) for node in graphs.inputs(module)]
    last = [[node] for node in graphs.outputs(module)]
    return {node for nodes in itertools.compress((*first, *last), module.meta.get(_CODED_PORTS, ())) for node in nodes}


class FloatPorts(NamedTuple):
    inputs: list[Node]
    outputs: list[Node]


def float_ports(module: GraphModule) -> FloatPorts:
    """Finds the nodes of the inputs and outputs that the program will have in float."""
    inputs, outputs = graphs.inputs(module), graphs.outputs(module)
    coded = set(itertools.compress((*inputs, *outputs), module.meta.get(_CODED_PORTS, ())))
    return FloatPorts(*([x for x in side if graphs.is_float(x) and x not in coded] for side in (inputs, outputs)))


def limit(place: Node, low: float, high: float) -> None:
    """Has calibration pass over what lies beyond these at one place."""
    place.meta[_BOUNDS] = low, high


def bounds(place: Node) -> tuple[float, float] | None:
    found: tuple[float, float] | None = place.meta.get(_BOUNDS)
    return found


def calibrate(module: GraphModule, samples: Iterable[eager.Sample]) -> None:
    def clamp(low: float, high: float) -> eager.Tap:
        return lambda x: x.clamp(low, high)

    taps = {node: clamp(*found) for node in module.graph.nodes if (found := bounds(node))}
    for _ in eager.run(_with_weights_observed(eager.tapped(module, taps)), samples):
        pass


def _with_weights_observed(copy: GraphModule) -> GraphModule:
    """Shows each weight to its min-max observer once, which is enough, and bypasses that observer."""
    fixed = graphs.constants(copy)
    for observer, places in groups(copy).items():
        are_weights = all(place in fixed and graphs.source(place).op == "get_attr" for place in places)
        if are_weights and type(observer) in (MinMaxObserver, PerChannelMinMaxObserver):
            for place in places:
                observer(graphs.attribute(copy, graphs.source(place)))
                bypass(place)
    copy.recompile()
    return copy
