"""Takes the float and the quantized model through all samples together, one layer at a time."""

import functools
import pickle
import tempfile
from collections.abc import Collection, Iterable, Iterator
from typing import IO

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node
from torch.utils import _pytree as pytree

from qpipe.worker.ir import graphs, products
from qpipe.worker.process import share
from qpipe.worker.quantize.recovery.moments import Moments
from qpipe.worker.quantize.recovery.rounding import Fit, Rounded
from qpipe.worker.quantize.simulation import Samples, Simulation, Values
from qpipe.worker.quantize.weights import Weight

_Pair = tuple[Values, Values]


def recover(
    weights: list[Weight], exact: Simulation, rounded: Simulation, samples: Samples, wanted: Collection[int]
) -> Iterator[tuple[Weight, Rounded]]:
    """Each layer sees what the earlier ones give once they are rounded. `rounded` is left with the new weights.

    A weight with several calls decides its own later inputs, so it is fitted to the float model's. So is state.
    """
    position = {node: index for index, node in enumerate(exact.calls)}
    last_use = {x: index for node, index in position.items() for x in node.all_input_nodes}
    weights = [
        x for x in weights if any(call in position and graphs.source(call) not in exact.constants for call in x.calls)
    ]
    shared = float_moments([weight for weight in weights if len(weight.calls) > 1], exact, samples, wanted)
    frontier, done = _Frontier((start, start) for start in exact.starts(samples(), wanted)), 0

    def inputs(call: Node, start: int, before: _Frontier, after: _Frontier) -> Iterator[tuple[Tensor, Tensor]]:
        for floats, codes in before.drain():
            exact.advance(floats, exact.calls[start : position[call]])
            rounded.advance(codes, exact.calls[start : position[call]])
            yield floats[graphs.source(call)], codes[graphs.source(call)]
            live = [node for node in floats if last_use.get(node, -1) >= position[call]]
            after.add(({node: floats[node] for node in live}, {node: codes[node] for node in live}))

    for weight in weights:
        if not (moments := shared.pop(weight, None)):
            (call,), moments, before, frontier = weight.calls, _empty(weight), frontier, _Frontier(())
            share.pipelined(functools.partial(_add, moments, weight), inputs(call, done, before, frontier))
            done = position[call]
        if moments.are_finite:
            result = Fit(weight, moments).rounded(weight.bits)
            adopt(weight, result, exact, rounded)
            yield weight, result
    frontier.close()


@torch.no_grad()
def _add(moments: Moments, weight: Weight, inputs: tuple[Tensor, Tensor]) -> None:
    (call,), (floats, codes) = weight.calls, inputs
    moments.add(products.patches(call, weight.value, codes), products.results(call, weight.value, floats - codes))


def adopt(weight: Weight, result: Rounded, exact: Simulation, rounded: Simulation) -> None:
    """Has the `rounded` simulation compute with the result."""
    rounded.constants |= dict.fromkeys(weight.places, result.value)
    weight.pin(result.steps)
    for bias in weight.biases:
        rounded.set_constant(bias, exact.constants[bias] + result.bias_change)


def float_moments(
    weights: list[Weight], exact: Simulation, samples: Samples, wanted: Collection[int]
) -> dict[Weight, Moments]:
    """Sums the moments of each weight's inputs in the float model, over all its calls."""
    found = {weight: _empty(weight) for weight in weights}
    owners = {call: weight for weight in weights for call in weight.calls}

    def note(node: Node, values: Values) -> None:
        if weight := owners.get(node):
            found[weight].add(products.patches(node, weight.value, exact.value(graphs.source(node), values)))

    for _ in exact.run(samples(), wanted if weights else (), note):
        pass
    return found


def _empty(weight: Weight) -> Moments:
    return Moments(products.as_matrices(weight.calls[0], weight.value), centred=bool(weight.biases))


class _Frontier:
    """Holds for each sample the results that later calls will read. They wait on disk, so that memory does not grow."""

    def __init__(self, pairs: Iterable[_Pair]) -> None:
        self._file: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts until it is drained)
        self._nodes: list[Node] = []
        self._count = 0
        for pair in pairs:
            self.add(pair)

    def add(self, pair: _Pair) -> None:
        self._nodes, self._count = list(pair[0]), self._count + 1
        pickle.dump([[_stored(values[x]) for x in self._nodes] for values in pair], self._file, protocol=5)

    def drain(self) -> Iterator[_Pair]:
        self._file.seek(0)
        for _ in range(self._count):
            floats, codes = (dict(zip(self._nodes, map(_loaded, x), strict=True)) for x in pickle.load(self._file))
            yield floats, codes
        self.close()

    def close(self) -> None:
        self._file.close()


def _stored(value: object) -> object:
    """Arrays pickle much faster than tensors."""
    return value.numpy() if isinstance(value, Tensor) else pytree.tree_map_only(Tensor, Tensor.numpy, value)


def _loaded(value: object) -> object:
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value)
    return pytree.tree_map_only(np.ndarray, torch.from_numpy, value)
