"""Measures how much of each tensor's rounding error reaches the outputs, by one backward pass for each sample.

With a random direction at the outputs, the square of gradient times error is on average the noise that the error makes
there. Noises from different tensors are taken to add.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from qpipe.worker.analysis import fidelity
from qpipe.worker.ir import eager, floats, graphs
from qpipe.worker.quantize import observers
from qpipe.worker.quantize.recovery.rounding import Rounded
from qpipe.worker.quantize.simulation import Samples, Simulation, Values
from qpipe.worker.quantize.weights import Weight

_POLES_AT_ZERO = ("rsqrt", "reciprocal", "log")
_OFTEN = 0.02
_FEWEST_PROBES = 32
"""With fewer samples than this, each gets several directions."""
Reading = tuple[Node, Node]
"""Holds a rounded tensor, and a node that reads it."""


@dataclass(frozen=True)
class Noises:
    """Each noise is a share of the outputs' variation."""

    of_readings: dict[Reading, float]
    of_weights: dict[Weight, dict[int, float]]


def measure(
    exact: Simulation,
    roundings: Mapping[Reading, eager.Tap],
    options: Mapping[Weight, Mapping[int, Rounded]],
    samples: Samples,
    wanted: Collection[int],
) -> Noises:
    """The simulation rounds nothing by itself.

    Gradients are those of the float model. In a model that 8 bits have ruined, they would say nothing.
    """
    targets, generator = _Targets(exact, samples, wanted), torch.Generator().manual_seed(0)
    leaves = {x: exact.constants[x].detach().requires_grad_() for w in options for x in (*w.places, *w.biases)}
    exact.constants |= leaves
    errors, probes = dict[Reading, _Error](), math.ceil(_FEWEST_PROBES / len(wanted))
    _tap(exact, {reading: _watched(reading, rounding, errors) for reading, rounding in roundings.items()})
    noise, vanished = defaultdict[Hashable, float](float), defaultdict[Reading, float](float)
    # A later operator may work in place on what an earlier one has kept.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
        for values in exact.run(samples(), wanted):
            sources = leaves | {reading: error.handle for reading, error in errors.items()}
            for reading in (x for x in errors if graphs.is_call(x[1], *_POLES_AT_ZERO)):
                vanished[reading] += errors[reading].vanished / len(wanted)
            for probe in (targets.probe(values, generator) for _ in range(probes)):
                if not probe.requires_grad:
                    continue
                found = torch.autograd.grad(probe, [*sources.values()], retain_graph=True, materialize_grads=True)
                gradients = dict(zip(sources, found, strict=True))
                for reading, error in errors.items():
                    noise[reading] += _effect(gradients[reading], error.value) ** 2 / probes
                for weight, choices in options.items():
                    for bits, rounded in choices.items():
                        effect = sum(_effect(gradients[x], rounded.value - weight.value) for x in weight.places)
                        effect += sum(_effect(gradients[x], rounded.bias_change) for x in weight.biases)
                        noise[weight, bits] += effect**2 / probes
    # A gradient says nothing of a division by zero.
    noise |= {reading: 1.0 for reading, share in vanished.items() if share > _OFTEN}
    return Noises(
        {reading: noise[reading] for reading in roundings},
        {weight: {bits: noise[weight, bits] for bits in choices} for weight, choices in options.items()},
    )


def simulate(
    exact: Simulation, choices: Iterable[Mapping[Reading, eager.Tap]], samples: Samples, wanted: Collection[int]
) -> Iterator[float]:
    """Yields the noise that each choice of roundings really makes."""
    _tap(exact, {})
    targets = _Targets(exact, samples, wanted)
    expected = [targets.scaled(values) for values in exact.run(samples(), wanted)]
    for roundings in choices:
        _tap(exact, roundings)
        pairs = zip(expected, map(targets.scaled, exact.run(samples(), wanted)), strict=True)
        yield sum(
            float((x - y).nan_to_num(0, 0, 0).square().sum()) for pair in pairs for x, y in zip(*pair, strict=True)
        )


def _tap(simulation: Simulation, taps: Mapping[Reading, eager.Tap]) -> None:
    simulation.operand_taps = dict(taps)
    simulation.roundings = {place: tap for (place, reader), tap in taps.items() if reader.op == "output"}


def _effect(gradient: Tensor, error: Tensor) -> float:
    return float((gradient * error.detach()).nan_to_num_(0, 0, 0).sum())


class _Error(NamedTuple):
    value: Tensor
    handle: Tensor
    """These zeros are added to the tensor, and so get its gradient."""
    exact: Tensor

    @property
    def vanished(self) -> float:
        """Gives the share of the values that are rounded to 0."""
        return float(((self.value == -self.exact) & (self.exact != 0)).float().mean())


def _watched(reading: Reading, rounding: eager.Tap, errors: dict[Reading, _Error]) -> eager.Tap:
    bounds = observers.bounds(reading[0])

    def note_error(x: Tensor) -> Tensor:
        if not x.is_floating_point():
            return x
        exact = x.detach().clamp(*bounds) if bounds else x.detach()
        errors[reading] = _Error(rounding(exact) - exact, torch.zeros(()).expand_as(x).requires_grad_(), exact)
        return x + errors[reading].handle

    return note_error


class _Targets:
    """Holds the outputs, with a classifier's logits for its first, and the state that later calls turn into outputs."""

    def __init__(self, simulation: Simulation, samples: Samples, wanted: Collection[int]) -> None:
        self._logits = fidelity.logits(simulation)
        writes = [x for x in simulation.calls if graphs.mutates(x) and graphs.storage(x) in simulation.state]
        # What `output-scales` has given a scale of its own counts, however small it is in the output.
        kept = (node for node in simulation.calls if floats.is_kept(node))
        before_floats = [x for node in kept for x in node.all_input_nodes if x.op == "call_module"]
        nodes = [self._logits or simulation.outputs[0], *simulation.outputs[1:], *writes, *before_floats]
        self._is_softmax = self._logits not in (None, simulation.outputs[0])
        sums = defaultdict[Node, Tensor](lambda: torch.zeros(3, dtype=torch.float64))
        for values in simulation.run(samples(), wanted):
            for node in dict.fromkeys(nodes):
                if isinstance(x := values.get(node), Tensor) and x.is_floating_point():
                    own = self._of(node, values).double().nan_to_num(0, 0, 0)
                    sums[node] += torch.tensor([own.numel(), own.sum(), own.square().sum()])
        # About the mean, as the checks judge it. An offset is no signal.
        self._powers = {
            x: max(float(power - total**2 / count), 0) for x, (count, total, power) in sums.items() if count
        }

    def _of(self, node: Node, values: Values) -> Tensor:
        x: Tensor = values[node]
        return x - x.mean() if self._is_softmax and node is self._logits else x

    def scaled(self, values: Values) -> list[Tensor]:
        """Gives each target at the size at which its variation over all samples has a power of 1."""
        return [self._of(node, values) / power**0.5 for node, power in self._powers.items() if power]

    def probe(self, values: Values, generator: torch.Generator) -> Tensor:
        products = (x * (torch.randint(2, x.shape, generator=generator) * 2 - 1) for x in self.scaled(values))
        return sum((x.sum() for x in products), torch.zeros(()))
