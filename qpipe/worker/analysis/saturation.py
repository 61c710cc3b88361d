"""Counts the values that each quantized tensor clips."""

from collections.abc import Iterable, Iterator
from typing import Self

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.facts.numerics import Clipping
from qpipe.worker.ir import eager, graphs, origins, patterns, qdq

_MARGIN = 0.02
"""A value may exceed the range by this share of it. Observers trim the tails on purpose, and that loses little."""


class _Counter:
    def __init__(self, quantize: Node) -> None:
        self.node, self.encoding = quantize, qdq.encoding(quantize)
        self.matters = _bounds_that_matter(quantize)
        self.clipped = self.total = 0
        self.low, self.high = graphs.INFINITY, -graphs.INFINITY

    def add(self, x: Tensor) -> Tensor:
        if not x.numel():
            return x
        low, high = self.encoding.range
        margin, values = (high - low) * _MARGIN, x.clamp(*self.matters)
        smallest, largest = map(float, torch.aminmax(values))
        if smallest < low - margin or largest > high + margin:
            self.clipped += int(((values < low - margin) | (values > high + margin)).sum())
        self.low, self.high, self.total = min(self.low, smallest), max(self.high, largest), self.total + x.numel()
        return x


def _bounds_that_matter(quantize: Node) -> tuple[float, float]:
    """Returns the values that later operators tell apart. Clipping what they clamp or flatten loses nothing."""
    flat = {"exp": (-8.0, graphs.INFINITY), "sigmoid": (-8.0, 8.0), "tanh": (-4.0, 4.0)}
    bounds = patterns.bounds_that_matter(quantize, lambda x: graphs.clamp_bounds(x) or flat.get(origins.op_name(x)))
    return bounds or (-graphs.INFINITY, graphs.INFINITY)


class SaturationMeter:
    def __init__(self, quantized: GraphModule) -> None:
        self._module = quantized
        self._counters = [_Counter(node) for node in eager.activation_quantizers(quantized)]

    def run(self, samples: Iterable[eager.Sample]) -> Iterator[eager.Sample]:
        """Yields the graph's outputs, and counts as they are consumed."""
        return eager.run(eager.tapped(self._module, {x.node: x.add for x in self._counters}), samples)

    def count(self, samples: Iterable[eager.Sample]) -> Self:
        for _ in self.run(samples):
            pass
        return self

    def shares(self) -> dict[Node, float]:
        return {counter.node: counter.clipped / max(counter.total, 1) for counter in self._counters}

    def clipping(self) -> list[Clipping]:
        shares, upstream = self.shares(), dict[Node, float]()
        for node in self._module.graph.nodes:
            upstream[node] = max((max(upstream[x], shares.get(x, 0)) for x in node.all_input_nodes), default=0)
        return [
            Clipping(
                origin=origins.nearest(graphs.source(counter.node)),
                tensor=graphs.described(_computed(counter.node)),
                share=counter.clipped / counter.total,
                range=counter.encoding.range,
                upstream_share=upstream[counter.node],
                seen=(counter.low, counter.high),
            )
            for counter in self._counters
            if counter.clipped
        ]

    @property
    def input_overshoot(self) -> float:
        inputs = [counter for counter in self._counters if graphs.source(counter.node).op == "placeholder"]
        return max((max(-x.low, x.high) / x.encoding.scale for x in inputs if x.total), default=0.0)


def _computed(node: Node) -> Node:
    while qdq.is_conversion(node):
        node = graphs.source(node)
    return node
