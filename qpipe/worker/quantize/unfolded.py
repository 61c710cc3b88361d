"""Makes the Q/DQ graph that calibration saves. Its weights are still float, so later steps can round them anew."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import DerivedObserverOrFakeQuantize, MinMaxObserver, PerChannelMinMaxObserver
from torchao.quantization.pt2e.constant_fold import constant_fold
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

from qpipe.worker.ir import eager, graphs, origins, qdq
from qpipe.worker.quantize import observers, ranges

_KEY = "qpipe_observer"


@dataclass(frozen=True)
class ObserverNote:
    """Keeps what a Q's arguments do not say of the observer that it replaces."""

    group: int
    """Tensors that shared an observer have one number."""
    bounds: tuple[float, float] | None = None
    least_scale: float | None = None
    """Only a symmetric min-max observer has this, as weights do."""
    input_scale: float | None = None
    """A bias's scale is this times the weight's."""


def convert(calibrated: GraphModule) -> GraphModule:
    """Replaces each observer with a Q and a DQ. The notes lie in the metadata that saving a graph carries along."""
    for observer in ranges.choosing(calibrated):  # it is asked several times, and its search is slow
        ranges.pin(observer, *observer.calculate_qparams())
    groups = enumerate(observers.groups(calibrated).items())
    notes = {place.name: _note(group, observer, place) for group, (observer, places) in groups for place in places}
    earlier = {node.name for node in calibrated.graph.nodes}
    module: GraphModule = convert_pt2e(calibrated, fold_quantize=False)
    for node in graphs.calls(module):
        if _quantizes(node) and node.name not in earlier:
            found = next((notes[x.name] for x in node.meta.get("from_node", ()) if x.name in notes), ObserverNote(-1))
            node.meta["custom"] = {**node.meta.get("custom", {}), _KEY: dataclasses.asdict(found)}
    _untie_state(module)
    return module


def _untie_state(module: GraphModule) -> None:
    """A quantizer may give each reader of a buffer its own name for it. Exporting would join those and hide that."""
    for name in graphs.written_buffers(module):
        owner, _, attribute = name.rpartition(".")
        setattr(holder := module.get_submodule(owner), attribute, getattr(holder, attribute).clone())


def _note(group: int, observer: Any, place: Node) -> ObserverNote:
    note = ObserverNote(group, observers.bounds(place))
    if isinstance(observer, DerivedObserverOrFakeQuantize) and len(observer.obs_or_fqs) == 2:
        scale = torch.as_tensor(observer.obs_or_fqs[0].calculate_qparams()[0])
        return dataclasses.replace(note, input_scale=float(scale) if scale.numel() == 1 else None)
    symmetric = torch.per_tensor_symmetric, torch.per_channel_symmetric
    if isinstance(observer, MinMaxObserver | PerChannelMinMaxObserver) and observer.qscheme in symmetric:
        return dataclasses.replace(note, least_scale=float(observer.eps))
    return note


def _quantizes(node: Node) -> bool:
    return node.op == "call_function" and origins.op_name(node).startswith("quantize_")


def note(node: Node) -> ObserverNote | None:
    """Gives None for any node but a Q that was an observer."""
    found = node.meta.get("custom", {}).get(_KEY) if _quantizes(node) else None
    return found and ObserverNote(**found)


def quantizer_of(node: Node | None) -> Node | None:
    """Gives the Q before a DQ, if the two were an observer."""
    return graphs.source(node) if node and node.all_input_nodes and note(graphs.source(node)) else None


def scale(quantize: Node) -> Tensor:
    return _argument(quantize, 1)


def _argument(quantize: Node, position: int) -> Tensor:
    given, module = quantize.args[position], quantize.graph.owning_module
    assert isinstance(module, GraphModule)
    return torch.as_tensor(graphs.attribute(module, given) if isinstance(given, Node) else given)


def set_scale(quantize: Node, values: Tensor) -> None:
    if isinstance(quantize.args[1], Node):
        scale(quantize).data = values
    else:
        set_argument(quantize, "scale", float(values))


def set_argument(quantize: Node, name: str, value: float) -> None:
    """Changes a Q, and the DQs that read it."""
    for node in (quantize, *quantize.users):
        node.update_arg(list(graphs.arguments(node)).index(name), value)


def rounding(quantize: Node) -> eager.Tap | None:
    """Gives what a Q and its DQ do to real values, or None if the scale is not known ahead of time."""
    if not qdq.is_quantize(quantize) or qdq.is_dynamic(quantize):
        return None
    given, step, zero = graphs.arguments(quantize), scale(quantize).float(), _argument(quantize, 2).float()
    low, high = given["quant_min"], given["quant_max"]
    if step.numel() == 1:
        size, low, high = float(step), low - int(zero), high - int(zero)
        return lambda x: (x / size).round_().clamp_(low, high).mul_(size)

    def by_channel(x: Tensor) -> Tensor:
        codes = (x.movedim(given["axis"], -1) / step).round() + zero
        return ((codes.clamp(low, high) - zero) * step).movedim(-1, given["axis"])

    return by_channel


def fold(module: GraphModule) -> None:
    """Replaces each Q of a constant with its result."""
    for node in module.graph.nodes:
        if _KEY in (custom := node.meta.get("custom", {})):
            node.meta["custom"] = {key: value for key, value in custom.items() if key != _KEY}
    restore = eager.remembered(module)
    constant_fold(module, _quantizes)
    restore()  # folding really carries out a write that depends on no input
