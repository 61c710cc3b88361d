"""Runs the saved Q/DQ graph in float one call at a time, rounding its weights, its activations, both or neither."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from qpipe.worker.ir import eager, graphs
from qpipe.worker.ir.rewrite import Builder
from qpipe.worker.quantize import observers, unfolded

Samples = Callable[[], Iterator[eager.Sample]]
Values = dict[Node, Any]
"""These are the results of one sample, so far."""
Hook = Callable[[Node, Values], None]
"""A hook is called after each node, before any later one can overwrite what it took or gave."""


class FakeQuantizer(torch.nn.Module):
    """Stands for the Q and DQ of the activations that share a scale."""

    def __init__(self, quantize: Node) -> None:
        super().__init__()
        self.rounding, self.dtype = unfolded.rounding(quantize), graphs.value(quantize).dtype


def fake_quantize(module: GraphModule) -> None:
    """Replaces each activation's Q and DQs with one call, so that the graph has only real values."""
    fixed, shared = graphs.constants(module), dict[int, FakeQuantizer]()
    for quantize in graphs.calls(module):
        if (note := unfolded.note(quantize)) and quantize not in fixed:
            stand_in = shared.setdefault(note.group, FakeQuantizer(quantize))
            place = Builder(quantize).observe(graphs.source(quantize), stand_in)
            if note.bounds:
                observers.limit(place, *note.bounds)
            for dequantize in list(quantize.users):
                dequantize.replace_all_uses_with(place)
    module.graph.eliminate_dead_code()


class Simulation:
    """Takes a graph that `fake_quantize` has prepared."""

    def __init__(self, calibrated: GraphModule, *, weights: bool, activations: bool) -> None:
        fixed, end = graphs.constants(calibrated), calibrated.graph.find_nodes(op="output")[0]
        nodes = list(itertools.takewhile(lambda node: node is not end, calibrated.graph.nodes))
        self.calls = [node for node in nodes if node not in fixed and node.op not in ("placeholder", "get_attr")]
        self.outputs = graphs.outputs(calibrated)
        self._inputs = calibrated.graph.find_nodes(op="placeholder")
        stored = {node: graphs.attribute(calibrated, node) for node in nodes if node.op == "get_attr"}
        self.state = {node: value for node, value in stored.items() if node not in fixed}
        self.constants: Values = {node: value for node, value in stored.items() if node in fixed}
        places = [node for node in self.calls if node.op == "call_module" and activations]
        self.roundings = {x: found for x in places if (found := graphs.attribute(calibrated, x).rounding)}
        self.operand_taps: dict[tuple[Node, Node], eager.Tap] = {}
        """Each of these changes a value, only as one call reads it."""
        self._rounds_weights = weights
        self._event = graphs.event_buffer(calibrated)
        for node in (x for x in nodes if x in fixed and x not in stored and not unfolded.note(x)):
            if quantize := unfolded.quantizer_of(node):
                self.set_constant(node, self.constants[graphs.source(quantize)])
            else:
                self.advance(self.constants, [node])

    def starts(self, samples: Iterable[eager.Sample], wanted: Collection[int]) -> Iterator[Values]:
        """Yields the inputs and the state that some samples begin with. State passes through all of them, in order."""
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
            args, kwargs = map_arg((node.args, node.kwargs), functools.partial(self._operand, node, values))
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

    def set_constant(self, place: Node, value: Tensor) -> None:
        """Rounds it with the scale that its Q now has. With few bits in the weights, that of a bias is coarse."""
        quantize = unfolded.quantizer_of(place) if self._rounds_weights else None
        self.constants[place] = ((quantize and unfolded.rounding(quantize)) or _same)(value)

    def value(self, node: Node, values: Values) -> Any:
        return values[node] if node in values else self.constants[node]

    def _operand(self, call: Node, values: Values, node: Node) -> Any:
        return self.operand_taps.get((node, call), _same)(self.value(node, values))

    def results(self, values: Values) -> eager.Sample:
        return eager.tensors([self.value(node, values) for node in self.outputs if isinstance(node, Node)])


def _same(x: Tensor) -> Tensor:
    return x
