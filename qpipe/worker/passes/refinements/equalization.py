import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Declined, Fix
from qpipe.worker.analysis import channel_ranges, choices, scoring
from qpipe.worker.analysis.channel_ranges import ChannelRanges, Ranges
from qpipe.worker.analysis.fidelity import Split
from qpipe.worker.ir import eager, graphs, patterns, products
from qpipe.worker.ir.channels import FIXED, Channels, Factor, components

_STRENGTHS = torch.tensor([0, 0.25, 0.5, 0.7, 0.85])
"""A scale is this power of the one that would even a channel out. What that leaves is room for new samples."""
_HEADROOM = 1.5
_LARGEST_SCALE = 4096
_WORTHWHILE = 2
"""Channels are rescaled only if that divides the noise in the layers that read them by this."""
_WEIGHT_NOISE = 2
"""The weights' noise counts so many times, since they may yet get fewer than 8 bits."""
_MOST_JUDGED = 16


class Equalization(Fix):
    """Evens out the sizes of a tensor's channels, by moving a factor for each into the weights before and after it.

    A tensor has one scale, so a few loud channels leave the others a code or two. A factor passes through ReLU and its
    kin, residual sums, pools, gates, attention's values and whatever only moves data, and can start at a norm's gain.
    This costs nothing at run time. Each factor goes only as far as it helps the layers that read it, whose weights
    become less even in return. Inputs, outputs and state keep their values.
    """

    name = "equalization"
    kind = "refinement"
    requires = ("integer-kernels",)
    satisfies = "quantization-error"
    after = ("matrix-product",)  # which makes a linear layer of each product with a constant
    before = ("normalization", "pool-range")  # while a norm still has its gain, and a pool has no weights

    gain_db: float = 1
    """It is kept if it gains so much, on calibration samples that the factors were not taken from."""

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node | Declined]:
        channels = Channels(module, lambda x: bool((choice := context.choice(x)) and choice.scheme != "dynamic"))
        if not (readers := _readers(channels)):
            return
        split = Split.of(sum(1 for _ in context.samples()))
        tensors = [x for x in channels.labels if not graphs.moves_data(x) or any(x is y.source for y in readers)]
        shapes = {x: channels.labels[x].shape for x in tensors}
        of_all, fitting = channel_ranges.measure(module, shapes, context.samples(), {*split.fitting})
        if not channel_ranges.are_finite(of_all):
            return
        trial = _Rounding(channels, readers, fitting, context)
        if (scales := trial.best_scales()).eq(1).all():
            return
        gain = trial.measured_gain(module, scales, split)
        first = next(x.factor.call for x in readers if scales[x.factor.labels].ne(1).any())
        if gain < self.gain_db:
            yield Declined(first, f"it would gain {gain:.1f} dB")
            return
        scales = _Rounding(channels, readers, of_all, context).best_scales()
        yield from dict.fromkeys(x.call for x in channels.factors if x.power > 0 and scales[x.labels].ne(1).any())
        channels.rescale(scales)


@dataclass(frozen=True)
class _Reader:
    """A layer that divides its weights by the scales of what it reads."""

    factor: Factor
    weight: Tensor

    @property
    def source(self) -> Node:
        return graphs.source(self.factor.call)

    def matrix(self, like_weight: Tensor) -> Tensor:
        """Gives a row for each output. A batch norm has one weight in each."""
        full = like_weight.expand(self.weight.shape)
        return full[:, None] if full.dim() == 1 else products.as_matrices(self.factor.call, full).flatten(0, 1)

    def rounded(self, scales: Tensor) -> Tensor:
        """Gives its weight as rounding would leave it under these scales, with the scales undone."""
        own = scales[self.factor.labels]
        rows = self.matrix(self.weight / own)
        steps = (rows.abs().amax(1, keepdim=True) / 127).clamp(min=1e-30)
        codes = (rows / steps).round() * steps
        if self.weight.dim() == 1:
            return codes.flatten() * own
        call = self.factor.call
        return products.as_weight(call, codes.unflatten(0, (products.groups(call), -1)), self.weight) * own


def _readers(channels: Channels) -> list[_Reader]:
    return [_Reader(x, channels.value(x)) for x in channels.factors if x.power < 0 and x.labels.any()]


class _Rounding:
    """Predicts and measures the noise of rounding the labelled tensors, and the weights that read them."""

    def __init__(self, channels: Channels, readers: list[_Reader], ranges: Ranges, context: Context) -> None:
        self._labels, self._count, self._readers, self._context = channels.labels, channels.count, readers, context
        self._seen, self._ranges = ranges, {node: _as_rounded(node, seen) for node, seen in ranges.items()}

    def best_scales(self) -> Tensor:
        """Chooses one strength for each set of labels that share tensors."""
        shared = (labels[labels != FIXED] for labels in self._labels.values())
        sets = components(self._count, ((x, x[0]) for x in shared))
        options = self._evening_scales() ** _STRENGTHS[:, None]
        noise = defaultdict[int, Tensor](lambda: torch.zeros(len(options)))
        for reader in self._readers:
            noise[int(sets[reader.factor.labels].max())] += self._predicted_noise(reader, options)
        chosen = torch.zeros(self._count, dtype=torch.int64)
        for first, own in noise.items():
            chosen[sets == first] = own.argmin() if own[0] > _WORTHWHILE * own.min() else 0
        return options.gather(0, chosen[None])[0]

    def _evening_scales(self) -> Tensor:
        """Gives each label the largest scale that widens the range of none of its tensors."""
        scales = torch.full((self._count,), torch.inf)
        for node, ranges in self._ranges.items():
            # A channel that a ReLU has silenced keeps its size, or its bias would outgrow the layer's sums.
            reach = torch.where(ranges.peak > 0, ranges.peak + ranges.deviation, self._seen[node].peak)
            room = (ranges.peak.max() / (_HEADROOM * reach)).nan_to_num(torch.inf, torch.inf)
            scales = scales.scatter_reduce(0, self._labels[node].flatten(), room.flatten(), "amin")
        scales[FIXED] = 1
        return scales.nan_to_num(posinf=1).clamp(1, _LARGEST_SCALE)  # a channel of zeros says nothing of its size

    def _predicted_noise(self, reader: _Reader, options: Tensor) -> Tensor:
        """Gives for each option the share of noise in the reader's outputs, summed over them."""
        labels, ranges = self._labels[reader.source], self._ranges[reader.source]
        by_label = torch.zeros(self._count).scatter_reduce(0, labels.flatten(), ranges.power.flatten(), "amax")
        squares, powers = reader.matrix(reader.weight.square()), reader.matrix(by_label[reader.factor.labels])
        signal, shares = (squares * powers).sum(1), []
        for scales in options:
            gains = reader.matrix(scales[reader.factor.labels].square())
            step, weights = self._range(reader.source, scales)[2], squares / gains
            of_weights = weights.amax(1) / 127**2 * (powers * gains).sum(1)
            noise = (step**2 * weights.sum(1) + _WEIGHT_NOISE * of_weights) / 12
            shares.append((noise / (signal + noise)).nan_to_num().mean())
        return torch.stack(shares)

    def _range(self, node: Node, scales: Tensor) -> tuple[float, float, float]:
        """Gives a tensor's ends and its step."""
        ranges, own = self._ranges[node], scales[self._labels[node]]
        low, high = float((ranges.low * own).min()), float((ranges.high * own).max())
        is_wide = all(getattr(self._context.choice(x), "scheme", None) == "a16w8" for x in patterns.readers(node))
        return low, high, max(high - low, 1e-30) / (65535 if is_wide else 255)

    def measured_gain(self, module: GraphModule, scales: Tensor, split: Split) -> float:
        """Measures the worst output with and without the scales, on the samples that are kept for judging."""
        module, judged = choices.with_scores(module), {*split.judging[:_MOST_JUDGED]}

        def results(taps: dict[Node, eager.Tap]) -> list[eager.Sample]:
            return list(eager.run(eager.with_results_tapped(module, taps), samples()))

        def samples() -> Iterator[eager.Sample]:
            if graphs.written_buffers(module):  # its samples have to come in order
                return itertools.islice(self._context.samples(), 4 * _MOST_JUDGED)
            return (sample for index, sample in enumerate(self._context.samples()) if index in judged)

        exact = results({})
        before, after = (min(scoring.rewrite_sqnr(exact, results(self._taps(x)))) for x in (scales**0, scales))
        return after - before

    def _taps(self, scales: Tensor) -> dict[Node, eager.Tap]:
        def of_tensor(node: Node) -> eager.Tap:
            (low, high, step), own = self._range(node, scales), scales[self._labels[node]]
            return lambda x: ((x * own).clamp(low, high) / step).round() * (step / own)

        def of_weight(reader: _Reader) -> eager.Tap:
            rounded = reader.rounded(scales)
            return lambda _: rounded

        taps = {x: of_tensor(x) for x in self._ranges if not graphs.clamp_bounds(x) and not graphs.moves_data(x)}
        return taps | {graphs.arguments(x.factor.call)["weight"]: of_weight(x) for x in self._readers}


def _as_rounded(node: Node, seen: ChannelRanges) -> ChannelRanges:
    """Leaves out what a later clamp discards, as the tensor's quantization range will."""
    low, high = patterns.bounds_that_matter(node) or (-graphs.INFINITY, graphs.INFINITY)
    return replace(seen, low=seen.low.clamp(min=min(low, 0)), high=seen.high.clamp(max=max(high, 0)))
