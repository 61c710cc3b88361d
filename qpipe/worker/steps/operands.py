"""Finds the rounded operands of a simulated graph, and what it would take to give them 16 bits."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.facts import Origin
from qpipe.worker.analysis.ranking import Reading
from qpipe.worker.analysis.widening import NarrowOperand
from qpipe.worker.ir import eager, graphs, origins, products, sizes
from qpipe.worker.quantize import clusters, observers, unfolded
from qpipe.worker.quantize.clusters import Cluster
from qpipe.worker.steps.preparation import Preparation

_PRODUCTS_FOR_AN_ELEMENT = 24
"""Writing an element takes as long as so many multiplications: 32 on an Ethos-U55-128, and about 15 on a Cortex-M55."""
_CONVERSION = 2
"""A conversion adds a pass over 16-bit elements, where widening a call adds only the difference to 8-bit ones."""
_DEPTHWISE_PRODUCT = 6
"""A depthwise convolution keeps one multiplier in about so many busy."""


Calls = tuple[Origin, ...]


class Operands:
    """A rule can only pick a call of the model, so all nodes that come from one call are widened together."""

    def __init__(self, module: GraphModule, preparation: Preparation) -> None:
        self._preparation, ports, fixed = preparation, observers.at_coded_ports(module), graphs.constants(module)
        self.roundings: dict[Reading, eager.Tap] = {}
        self._cleared_by: dict[Reading, Calls] = {}
        self._tensors: list[tuple[NarrowOperand[Origin], list[Reading]]] = []
        self.work = defaultdict[Origin, float](float)
        """Widening a call is taken to double its work."""
        constants: dict[Node, list[Reading]] = {}
        for call in (x for x in graphs.calls(module) if x not in fixed and graphs.schema(x)):
            own = {(x, call): tap for x in call.all_input_nodes if (tap := _rounding_of_constant(x, call))}
            self.roundings |= own
            constants[call] = list(own)
            if origin := self._free(call):
                self.work[origin] += _work(call)
        for cluster in (x for x in clusters.find(module) if x.rounding.rounding):
            self.roundings |= {x: cluster.rounding.rounding for x in cluster.readings if not _overwrites(*x)}
            joined = [reading for call in cluster.inside for reading in constants.pop(call, ())]
            if cluster.rounding.dtype == torch.int8 and ports.isdisjoint(cluster.places):
                self._add_tensor(cluster, joined)
        for call, readings in constants.items():
            if readings and (origin := self._free(call)):
                self._cleared_by |= dict.fromkeys(readings, (origin,))
                self._tensors.append((NarrowOperand((), {}, (), 0), readings))

    def with_noises(self, noises: Mapping[Reading, float]) -> Iterator[NarrowOperand[Origin]]:
        """Describes those that can be widened."""
        for operand, readings in self._tensors:
            own = defaultdict[Calls, float](float)
            for reading in filter(self._cleared_by.__contains__, readings):
                own[self._cleared_by[reading]] += noises.get(reading, 0)
            yield replace(operand, noises=own)

    def removable(self, wide: Set[Origin]) -> dict[Reading, eager.Tap]:
        """Gives the roundings that are left once some calls are wide, and that further calls would remove."""
        left = (reading for reading, calls in self._cleared_by.items() if not wide >= {*calls})
        return {reading: self.roundings[reading] for reading in left if reading in self.roundings}

    def _add_tensor(self, cluster: Cluster, constants: list[Reading]) -> None:
        """`constants` are joined with the tensor, as a class token is, and so have its width."""
        makers = [x for x in cluster.makers if x.op == "call_function"]
        rigid = [*(x for x in makers if not clusters.writes_any_width(x)), *filter(clusters.selects, cluster.inside)]
        if (needs := self._all_free(rigid)) is None:
            return
        # What a float operator, an output or the state gets is as fine as its makers made it.
        readers = [reader for _, reader in cluster.readings if self._takes_codes(reader)]
        for place, reader in cluster.readings:
            if calls := self._all_free([reader] if reader in readers else makers):
                self._cleared_by[place, reader] = tuple(dict.fromkeys((*needs, *calls)))
        if calls := self._all_free([*rigid, *readers]):
            self._cleared_by |= dict.fromkeys(constants, calls)
        conversion = _CONVERSION * _PRODUCTS_FOR_AN_ELEMENT * _elements(cluster.places[0])
        operand = NarrowOperand(needs, {}, tuple(map(self._free, readers)), conversion)
        self._tensors.append((operand, [*cluster.readings, *constants]))

    def _takes_codes(self, node: Node) -> bool:
        return bool(graphs.schema(node) and self._preparation.plan.choose(node)) and not graphs.writes_state(node)

    def _free(self, call: Node) -> Origin | None:
        """Gives a call's origin, if it is quantized and no rule of the spec has set its scheme."""
        is_set = self._preparation.overrides.last_match(call, lambda x: not x.sets_only_bits)
        return origins.of(call) if self._preparation.plan.choose(call) and not is_set else None

    def _all_free(self, calls: list[Node]) -> Calls | None:
        found = dict.fromkeys(map(self._free, calls))
        return None if None in found else tuple(filter(None, found))


def _rounding_of_constant(operand: Node, call: Node) -> eager.Tap | None:
    """Weights and biases are ranked apart."""
    quantize = None if graphs.is_call(call, *products.NAMES) else unfolded.quantizer_of(operand)
    return unfolded.rounding(quantize) if quantize else None


def _overwrites(place: Node, reader: Node) -> bool:
    return graphs.writes_state(reader) and reader.args[0] is place


def _elements(node: Node) -> int:
    value = graphs.value(graphs.unobserved(node))
    return math.prod(sizes.greatest(value)) if isinstance(value, Tensor) else 0


def _work(call: Node) -> float:
    """Estimates a call's time, in multiplications."""
    if graphs.moves_data(call):
        return 0
    each = 0
    if graphs.is_call(call, *products.NAMES):
        weight = graphs.shape(graphs.arguments(call)["weight"])
        each = math.prod(weight[1:]) * (_DEPTHWISE_PRODUCT if products.groups(call) > 1 and weight[1] == 1 else 1)
    elif graphs.is_call(call, "bmm", "matmul", "mm"):
        each = graphs.shape(graphs.source(call))[-1]
    return each * _elements(call) + _PRODUCTS_FOR_AN_ELEMENT * max(map(_elements, (call, *call.all_input_nodes[:1])))
