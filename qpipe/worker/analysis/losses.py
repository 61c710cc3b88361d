"""Measures what some roundings cost at the outputs, by making only those.

Trying each by itself takes one run for each. A search that halves the list, and follows only the worst few parts,
finds the worst in some dozens of runs, in a network of any depth.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.worker.analysis import scoring
from qpipe.worker.ir import eager, graphs, origins
from qpipe.worker.quantize.simulation import Hook, Simulation

Constants = Mapping[Node, list[Any]]
"""Each call has the values of its inputs in order, with None for those that are computed."""

_FOLLOWED = 4
_MOST_NOISE = 1e30
"""This stands for an infinite error, so that shares of it can be taken."""


@dataclass(frozen=True, eq=False)
class Suspect:
    """Stands for the rounding of one tensor at the place `node`, or of the constants that the call `node` reads."""

    node: Node
    rounding: eager.Tap | None = None
    constants: Mapping[Node, Tensor] = field(default_factory=dict)

    @property
    def maker(self) -> Node:
        """Gives the call or the input that is to blame."""
        return graphs.unobserved(self.node)

    @property
    def is_repeated(self) -> bool:
        """Tells whether it only rounds again what an earlier suspect has rounded in the same way."""
        return bool(self.rounding) and _has_the_scale(graphs.source(self.node), self.node)


def constants_by_call(exact: Simulation) -> Constants:
    """Notes what each call reads, before recovery replaces some of it."""
    return {call: [exact.constants.get(x) for x in call.all_input_nodes] for call in exact.calls}


class Experiments:
    """Runs the graph on a few samples, with only the roundings of some suspects."""

    def __init__(self, rounded: Simulation, floats: Constants, samples: list[eager.Sample]) -> None:
        """It takes over `rounded`, which rounds everything."""
        self._simulation, self._samples = rounded, samples
        self.exact = dict(rounded.constants)
        self.suspects: list[Suspect] = []
        for node in rounded.calls:
            if node in rounded.roundings:
                self.suspects.append(Suspect(node, rounded.roundings[node]))
            given = zip(node.all_input_nodes, floats[node], strict=False)
            if changed := {x: own for x, own in given if isinstance(own, Tensor) and not own.equal(self.exact[x])}:
                self.suspects.append(Suspect(node, constants={x: rounded.constants[x] for x in changed}))
                self.exact |= changed
        self._expected = self.run([])
        self._whole = self.errors(self.suspects)

    def only(self, suspects: Iterable[Suspect]) -> Simulation:
        simulation = self._simulation
        simulation.constants, simulation.roundings = dict(self.exact), {}
        for suspect in suspects:
            simulation.constants |= suspect.constants
            simulation.roundings |= {suspect.node: suspect.rounding} if suspect.rounding else {}
        return simulation

    def run(self, suspects: Iterable[Suspect], hook: Hook | None = None) -> list[eager.Sample]:
        own = self.only(suspects)
        return [own.results(values) for values in own.run(self._samples, range(len(self._samples)), hook)]

    def errors(self, suspects: Iterable[Suspect]) -> list[scoring.Sqnr]:
        """Measures each output."""
        meters = [scoring.Sqnr() for _ in self._expected[0]]
        for expected, actual in zip(self._expected, self.run(suspects), strict=True):
            for meter, *pair in zip(meters, expected, actual, strict=True):
                meter.add(*pair)
        return meters

    def shares(self, suspects: Iterable[Suspect]) -> list[float]:
        """Gives their error at each output, over that of all suspects. A later clipping may make it more than 1."""
        pairs = zip(self.errors(suspects), self._whole, strict=True)
        return [
            min(own.noise, _MOST_NOISE) / min(whole.noise, _MOST_NOISE) if whole.noise else 0 for own, whole in pairs
        ]

    def worst(self, outputs: Iterable[int]) -> dict[Suspect, list[float]]:
        """Finds the few worst suspects for each of some outputs, with their shares."""
        suspects = [suspect for suspect in self.suspects if not suspect.is_repeated]
        shares = functools.cache(lambda part: self.shares(suspects[at] for at in part))
        found = {at for output in outputs for at in _search(len(suspects), shares, output)}
        return {suspects[at]: shares(range(at, at + 1)) for at in sorted(found)}


def _search(count: int, shares: Callable[[range], list[float]], output: int) -> list[int]:
    parts = [range(count)] if count else []
    while any(len(part) > 1 for part in parts):
        parts = [half for part in parts for half in (part[: len(part) // 2], part[len(part) // 2 :]) if half]
        if len(parts) > _FOLLOWED:
            parts = sorted(parts, key=lambda part: -shares(part)[output])[:_FOLLOWED]
    return [at for (at,) in parts]


def _has_the_scale(node: Node, place: Node) -> bool:
    """Tells whether a node only passes on values that have been rounded as they are at a place."""
    if node.op == "call_module":
        return group(node) is group(place)
    passes_on = graphs.moves_data(node) or graphs.clamp_bounds(node) or origins.op_name(node).startswith("max_pool")
    inputs = [x for x in node.all_input_nodes if graphs.is_float(x)]
    return bool(passes_on and inputs) and all(_has_the_scale(x, place) for x in inputs)


def group(place: Node) -> object:
    """Gives what the places that share a scale have in common."""
    module = place.graph.owning_module
    assert isinstance(module, GraphModule)
    return graphs.attribute(module, place)
