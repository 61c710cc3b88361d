"""Run a calibrated graph as it will compute once it is converted, one call at a time."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg
from torchao.quantization.pt2e import DerivedObserverOrFakeQuantize

from qpipe.worker.ir import eager, graphs
from qpipe.worker.quantize import observers, ranges

Samples = Callable[[], Iterator[eager.Sample]]
Values = dict[Node, Any]
"""The results of one sample, so far."""
Hook = Callable[[Node, Values], None]
"""Called after each node, before any later one can overwrite what it took or gave."""


class Simulation:
    """It rounds the weights, the activations, both or neither. The graph's observers see nothing of it."""

    def __init__(self, calibrated: GraphModule, *, weights: bool, activations: bool) -> None:
        fixed, end = graphs.constants(calibrated), calibrated.graph.find_nodes(op="output")[0]
        nodes = list(itertools.takewhile(lambda node: node is not end, calibrated.graph.nodes))
        self.calls = [node for node in nodes if node not in fixed and node.op not in ("placeholder", "get_attr")]
        self.outputs = graphs.outputs(calibrated)
        self._inputs = calibrated.graph.find_nodes(op="placeholder")
        stored = {node: graphs.attribute(calibrated, node) for node in nodes if node.op == "get_attr"}
        self.state = {node: value for node, value in stored.items() if node not in fixed}
        self.constants: Values = {node: value for node, value in stored.items() if node in fixed}
        places, self.roundings = observers.groups(calibrated), dict[Node, eager.Tap]()
        for observer in (*ranges.choosing(calibrated), *filter(_is_derived, places)):
            if wanted := [x for x in places[observer] if x < end and (weights if x in fixed else activations)]:
                self.roundings |= dict.fromkeys(wanted, _rounding(observer))
        self._module, self._event = calibrated, graphs.event_buffer(calibrated)
        self.advance(self.constants, [node for node in nodes if node in fixed and node not in stored])

    def starts(self, samples: Iterable[eager.Sample], wanted: Collection[int]) -> Iterator[Values]:
        """The inputs and the state that some samples begin with. State passes through all of them, in order."""
        for index, sample in enumerate(itertools.islice(samples, max(wanted, default=-1) + 1)):
            if index == 0 or eager.event_of(sample) == eager.RESTART:
                state = {node.target: value.clone() for node, value in self.state.items()}
            elif self._event and eager.event_of(sample):
                state[self._event.target].fill_(eager.event_of(sample))
            if index in wanted:
                yield self._start(sample, {name: value.clone() for name, value in state.items()})
            if state:
                with torch.no_grad():  # or each sample's gradients would reach back through all earlier ones
                    self.advance(self._start(sample, state), self.calls)

    def _start(self, sample: eager.Sample, state: dict[Any, Tensor]) -> Values:
        inputs = {node: x.clone() for node, x in zip(self._inputs, sample, strict=True)}
        return inputs | {node: state[node.target] for node in self.state}

    def advance(self, values: Values, calls: Iterable[Node], hook: Hook | None = None) -> None:
        for node in calls:
            args, kwargs = map_arg((node.args, node.kwargs), lambda x: self.value(x, values))
            target: Any = self.roundings.get(node, _same) if node.op == "call_module" else node.target
            values[node] = target(*args, **kwargs)
            if hook:
                hook(node, values)

    def run(
        self, samples: Iterable[eager.Sample], wanted: Collection[int], hook: Hook | None = None
    ) -> Iterator[Values]:
        for values in self.starts(samples, wanted):
            self.advance(values, self.calls, hook)
            yield values

    def set_bias(self, place: Node, value: Tensor) -> None:
        """Its step is the input's times the weight's, as that now stands. With few bits, that is coarse."""
        observer = self._module.get_submodule(str(place.target)) if place in self.roundings else None
        self.constants[place] = _rounding(observer)(value) if observer else value

    def value(self, node: Node, values: Values) -> Any:
        return values[node] if node in values else self.constants[node]

    def results(self, values: Values) -> eager.Sample:
        return eager.tensors([self.value(node, values) for node in self.outputs if isinstance(node, Node)])


def _same(x: Tensor) -> Tensor:
    return x


def _is_derived(observer: Any) -> bool:
    return isinstance(observer, DerivedObserverOrFakeQuantize)


def _rounding(observer: Any) -> eager.Tap:
    if hasattr(observer, "convert"):  # it has a way of its own
        return _same
    scale, zero_point = map(torch.as_tensor, observer.calculate_qparams())
    if scale.numel() > 1:
        scale, zero_point = scale.float(), zero_point.float()

        def by_channel(x: Tensor) -> Tensor:
            codes = (x.movedim(observer.ch_axis, -1) / scale).round() + zero_point
            rounded = (codes.clamp(observer.quant_min, observer.quant_max) - zero_point) * scale
            return rounded.movedim(-1, observer.ch_axis)

        return by_channel
    step, low, high = float(scale), observer.quant_min - int(zero_point), observer.quant_max - int(zero_point)
    return lambda x: (x / step).round_().clamp_(low, high).mul_(step) if x.is_floating_point() else x
