"""Finds the rounded operands of a simulated graph, and what it would take to give them 16 bits."""

import math
from collections import defaultdict
from collections.abc import Mapping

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


class Operands:
    """A rule can only pick a call of the model, so all nodes that come from one call are widened together."""

    def __init__(self, module: GraphModule, preparation: Preparation) -> None:
        self._preparation, self._ports = preparation, observers.at_coded_ports(module)
        self._clusters, fixed = [x for x in clusters.find(module) if x.rounding.rounding], graphs.constants(module)
        calls = [x for x in graphs.calls(module) if x not in fixed and graphs.schema(x)]
        self._constants = {
            (operand, call): rounding
            for call in calls
            for operand in ([] if graphs.is_call(call, *products.NAMES) else call.all_input_nodes)
            if (quantize := unfolded.quantizer_of(operand)) and (rounding := unfolded.rounding(quantize))
        }
        self.work = defaultdict[Origin, float](float)
        """Widening a call is taken to double its work."""
        for call in calls:
            if origin := self._free(call):
                self.work[origin] += _work(call)

    @property
    def roundings(self) -> dict[Reading, eager.Tap]:
        found = {reading: x.rounding.rounding for x in self._clusters for reading in x.readings}
        return {reading: tap for reading, tap in found.items() if not _overwrites(*reading)} | self._constants

    def described(self, noises: Mapping[Reading, float]) -> list[NarrowOperand[Origin]]:
        """Describes those that can be widened."""
        found = [self._tensor(x, noises) for x in self._clusters if x.rounding.dtype == torch.int8]
        constants = [(self._free(call), noises[operand, call]) for operand, call in self._constants]
        return [*filter(None, found), *(NarrowOperand((), {(x,): noise}, (), 0) for x, noise in constants if x)]

    def _tensor(self, cluster: Cluster, noises: Mapping[Reading, float]) -> NarrowOperand[Origin] | None:
        makers = [x for x in cluster.makers if x.op == "call_function"]
        needs = self._all_free(
            [*(x for x in makers if not clusters.writes_any_width(x)), *filter(clusters.selects, cluster.inside)]
        )
        if needs is None or not self._ports.isdisjoint(cluster.places):
            return None
        own, readers = defaultdict[tuple[Origin, ...], float](float), list[Origin | None]()
        for reading in cluster.readings:
            # What a float operator, an output or the state gets is as fine as its makers made it.
            is_integer = graphs.schema(reader := reading[1]) and self._preparation.plan.choose(reader)
            is_integer = is_integer and not graphs.writes_state(reader)
            if calls := self._all_free([reader] if is_integer else makers):
                own[tuple(dict.fromkeys((*needs, *calls)))] += noises.get(reading, 0)
            readers += [self._free(reader)] if is_integer else []
        return NarrowOperand(
            needs, own, tuple(readers), _CONVERSION * _PRODUCTS_FOR_AN_ELEMENT * _elements(cluster.places[0])
        )

    def _free(self, call: Node) -> Origin | None:
        """Gives a call's origin, if it is quantized and no rule of the spec has picked it."""
        is_free = self._preparation.plan.choose(call) and not self._preparation.overrides.last_match(
            call, lambda x: not x.sets_only_bits
        )
        return origins.of(call) if is_free else None

    def _all_free(self, calls: list[Node]) -> tuple[Origin, ...] | None:
        found = dict.fromkeys(map(self._free, calls))
        return None if None in found else tuple(filter(None, found))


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
