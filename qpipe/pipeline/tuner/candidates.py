"""Lists candidate bit widths from the smallest model to the largest, with each one's predicted size and noise."""

import itertools
import math
import statistics
from dataclasses import dataclass, replace

from qpipe.facts.precision import Precision, RankingFacts
from qpipe.spec.quantizer_section import Override
from qpipe.spec.sections import Spec

_SIZE_BUCKETS = 400
_NEGLIGIBLE = 0.1
"""Removing no more than this share of the noise is not worth a 16-bit tensor."""
_WIDE_TENSOR_BYTES = 1024
"""This is a guess at the size of a 16-bit tensor's rescales, and of the wider biases around it."""
_Partial = tuple[int, float, tuple[int, ...]]
"""Holds the size, the noise and the bit widths of the first few layers."""


@dataclass(frozen=True)
class Candidate:
    bits: tuple[int, ...]
    """Each layer's weights have this width."""
    widened: int = 0
    """This many of the noisiest tensors have 16 bits."""


class PrecisionCandidates:
    def __init__(self, ranking: RankingFacts, spec: Spec) -> None:
        assert spec.quantization
        self._layers, self._settings, target = ranking.layers, spec.quantization, spec.target.kind
        self._tensors = [x for x in ranking.tensors if x.rules and "a16w8" in target.schemes]
        self._other_noise = sum(x.noise for x in ranking.tensors) - sum(x.noise for x in self._tensors)
        self._remaining = list(itertools.accumulate((x.noise for x in reversed(self._tensors)), initial=0.0))[::-1]
        """Item n is the noise that remains in the tensors once the first n have 16 bits."""
        self.by_size = self._front() if target.has_narrow_weights else self._front()[-1:]
        """These have 8-bit activations and the least noise for their size. The smallest comes first."""

    def _front(self) -> list[Candidate]:
        """Solves a knapsack problem layer by layer, keeping only the best of the choices that are alike in size."""
        front: list[_Partial] = [(0, 0, ())]
        for layer in self._layers:
            grown = sorted(
                (size + layer.bytes[bits], noise + layer.noise[bits], (*chosen, bits))
                for size, noise, chosen in front
                for bits in layer.bytes
            )
            front, grain = grown[:1], (grown[-1][0] - grown[0][0]) // _SIZE_BUCKETS + 1
            for choice in sorted(grown, key=lambda x: (x[0] // grain, x[1])):
                if choice[1] < front[-1][1]:
                    front.append(choice)
        widest = tuple(max(layer.bytes) for layer in self._layers)
        return [Candidate(bits) for bits in dict.fromkeys([*(bits for *_, bits in front if bits != widest), widest])]

    def widenings(self, candidate: Candidate) -> list[Candidate]:
        """Lists the candidate with ever more 16-bit tensors, until the noise of the other tensors is negligible."""
        candidates = [candidate]
        while self._remaining[candidates[-1].widened] > _NEGLIGIBLE * self._noise(candidates[-1]):
            candidates.append(replace(candidate, widened=candidates[-1].widened + 1))
        return candidates

    def with_wide_tensors(self, candidates: list[Candidate]) -> list[Candidate]:
        """Adds a balanced version of each candidate, and drops any that is no more accurate than a smaller one."""
        worthwhile: list[Candidate] = []
        for candidate in sorted([*candidates, *map(self._balanced, candidates)], key=self.bytes):
            if not worthwhile or self.db(candidate) > self.db(worthwhile[-1]):
                worthwhile.append(candidate)
        return worthwhile

    def _balanced(self, candidate: Candidate) -> Candidate:
        """Widens tensors until most of the noise comes from elsewhere."""
        candidates = self.widenings(candidate)
        return next((x for x in candidates if self._remaining[x.widened] <= self._noise(x) / 2), candidates[-1])

    def _noise(self, candidate: Candidate) -> float:
        of_weights = sum(layer.noise[bits] for layer, bits in zip(self._layers, candidate.bits, strict=True))
        return of_weights + self._remaining[candidate.widened] + self._other_noise

    def db(self, candidate: Candidate) -> float:
        """Predicts the SQNR. Differences between candidates are more reliable than the figure itself."""
        return -10 * math.log10(max(self._noise(candidate), 1e-20))

    def bytes(self, candidate: Candidate) -> int:
        """Predicts the size of the part of a program that differs between candidates."""
        weights = sum(layer.bytes[bits] for layer, bits in zip(self._layers, candidate.bits, strict=True))
        return weights + _WIDE_TENSOR_BYTES * candidate.widened

    def mean_bits(self, candidate: Candidate) -> float:
        return statistics.fmean(candidate.bits, [layer.weights for layer in self._layers]) if self._layers else 8

    def precision(self, candidate: Candidate) -> Precision:
        """Puts the rules for weights last, where they do not make calibration run again."""
        widened = dict.fromkeys(rule for tensor in self._tensors[: candidate.widened] for rule in tensor.rules)
        rules = [Override(**dict(x), scheme="a16w8", weight_bits=self._settings.weight_bits) for x in widened]
        for layer, bits in zip(self._layers, candidate.bits, strict=True):
            rules += [Override(**dict(rule), weight_bits=bits) for rule in layer.rules if bits < 8]
        return Precision(overrides=[*self._settings.overrides, *rules])
