"""The precisions that are worth trying, in order, and what the ranking predicts of each."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from qpipe.facts.precision import Precision, RankingFacts
from qpipe.spec.quantizer_section import Override
from qpipe.spec.sections import Spec

_RUNGS = 400
_NEGLIGIBLE = 0.1
"""Of all noise. To remove so little is not worth any 16-bit tensor."""
_WIDE_TENSOR_BYTES = 1024
"""A guess at its rescales, and at the wider biases around it."""
_Partial = tuple[int, float, tuple[int, ...]]
"""The size, the noise and the bits of the first few layers."""


@dataclass(frozen=True)
class Rung:
    bits: tuple[int, ...]
    """For each layer's weights."""
    widened: int = 0
    """So many of the noisiest tensors have 16 bits."""


class Ladder:
    def __init__(self, ranking: RankingFacts, spec: Spec) -> None:
        assert spec.quantization
        self._layers, self._settings, target = ranking.layers, spec.quantization, spec.target.kind
        self._tensors = [x for x in ranking.tensors if x.rules and "a16w8" in target.schemes]
        self._other_noise = sum(x.noise for x in ranking.tensors) - sum(x.noise for x in self._tensors)
        self._left = list(itertools.accumulate((x.noise for x in reversed(self._tensors)), initial=0.0))[::-1]
        """The noise of the tensors from each on."""
        self.by_size = self._front() if target.has_narrow_weights else self._front()[-1:]
        """From the smallest up, with 8-bit activations: at each size, the least noise."""

    def _front(self) -> list[Rung]:
        """A knapsack, solved layer by layer. Of choices that differ little in size, only the best is carried on."""
        front: list[_Partial] = [(0, 0, ())]
        for layer in self._layers:
            grown = sorted(
                (size + layer.bytes[bits], noise + layer.noise[bits], (*chosen, bits))
                for size, noise, chosen in front
                for bits in layer.bytes
            )
            front, grain = grown[:1], (grown[-1][0] - grown[0][0]) // _RUNGS + 1
            for alike in _by_size(grown, grain):
                if (best := min(alike, key=lambda x: x[1]))[1] < front[-1][1]:
                    front.append(best)
        widest = tuple(max(layer.bytes) for layer in self._layers)
        return [Rung(bits) for bits in dict.fromkeys([*(bits for *_, bits in front if bits != widest), widest])]

    def widenings(self, rung: Rung) -> list[Rung]:
        """The rung, and then ever more tensors in 16 bits, as long as those that are left matter."""
        rungs = [rung]
        while self._left[rungs[-1].widened] > _NEGLIGIBLE * self._noise(rungs[-1]):
            rungs.append(replace(rung, widened=rungs[-1].widened + 1))
        return rungs

    def with_wide_tensors(self, rungs: list[Rung]) -> list[Rung]:
        """These, and each with so many 16-bit tensors that most noise is the weights'. Only those worth their size."""
        worthwhile: list[Rung] = []
        for rung in sorted([*rungs, *map(self._balanced, rungs)], key=self.bytes):
            if not worthwhile or self.db(rung) > self.db(worthwhile[-1]):
                worthwhile.append(rung)
        return worthwhile

    def _balanced(self, rung: Rung) -> Rung:
        rungs = self.widenings(rung)
        return next((x for x in rungs if self._left[x.widened] <= self._noise(x) / 2), rungs[-1])

    def _noise(self, rung: Rung) -> float:
        of_weights = sum(layer.noise[bits] for layer, bits in zip(self._layers, rung.bits, strict=True))
        return of_weights + self._left[rung.widened] + self._other_noise

    def db(self, rung: Rung) -> float:
        """Differences between rungs are more reliable than the figure itself."""
        return -10 * math.log10(max(self._noise(rung), 1e-20))

    def bytes(self, rung: Rung) -> int:
        """Of the part of a program that differs from rung to rung."""
        weights = sum(layer.bytes[bits] for layer, bits in zip(self._layers, rung.bits, strict=True))
        return weights + _WIDE_TENSOR_BYTES * rung.widened

    def mean_bits(self, rung: Rung) -> float:
        counts = [layer.weights for layer in self._layers]
        return sum(count * bits for count, bits in zip(counts, rung.bits, strict=True)) / sum(counts) if counts else 8

    def precision(self, rung: Rung) -> Precision:
        """Rules for weights come last, where they do not make calibration run again."""
        widened = dict.fromkeys(rule for tensor in self._tensors[: rung.widened] for rule in tensor.rules)
        rules = [Override(**dict(x), scheme="a16w8", weight_bits=self._settings.weight_bits) for x in widened]
        for layer, bits in zip(self._layers, rung.bits, strict=True):
            rules += [Override(**dict(rule), weight_bits=bits) for rule in layer.rules if bits < 8]
        return Precision(overrides=[*self._settings.overrides, *rules])


def _by_size(choices: list[_Partial], grain: int) -> Iterator[Iterator[_Partial]]:
    return (alike for _, alike in itertools.groupby(choices, lambda x: x[0] // grain))
