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
    """It takes this many of the ranking's widenings. One more than there are stands for `a16w8`."""


class PrecisionCandidates:
    def __init__(self, ranking: RankingFacts, spec: Spec) -> None:
        assert spec.quantization
        self._layers, self._settings, target = ranking.layers, spec.quantization, spec.target.kind
        self._steps = ranking.widenings if "a16w8" in target.schemes else []
        self._remaining = list(itertools.accumulate([0.0, 0.0, *(x.noise for x in reversed(self._steps))]))[::-1]
        """Item n is the noise that the widenings after the first n would remove."""
        self._other_noise = ranking.other_noise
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

    def uniform(self, candidate: Candidate) -> Candidate:
        """Gives the candidate with the same weights and the scheme `a16w8`."""
        return replace(candidate, widened=len(self._steps) + 1)

    def is_uniform(self, candidate: Candidate) -> bool:
        return candidate == self.uniform(candidate)

    def wide_tensors(self, candidate: Candidate) -> int:
        return max((x.tensors for x in self._steps[: candidate.widened]), default=0)

    def removable_noise(self, candidate: Candidate) -> float:
        return self._remaining[candidate.widened]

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
        return weights + _WIDE_TENSOR_BYTES * self.wide_tensors(candidate)

    def mean_bits(self, candidate: Candidate) -> float:
        return statistics.fmean(candidate.bits, [layer.weights for layer in self._layers]) if self._layers else 8

    def precision(self, candidate: Candidate) -> Precision:
        """Puts the rules for weights last, where they do not make calibration run again."""
        is_uniform = self.is_uniform(candidate)
        widened = [] if is_uniform else [rule for step in self._steps[: candidate.widened] for rule in step.rules]
        rules = [Override(**dict(x), scheme="a16w8", weight_bits=self._settings.weight_bits) for x in widened]
        for layer, bits in zip(self._layers, candidate.bits, strict=True):
            rules += [Override(**dict(rule), weight_bits=bits) for rule in layer.rules if bits < 8]
        return Precision(scheme="a16w8" if is_uniform else "a8w8", overrides=[*self._settings.overrides, *rules])
