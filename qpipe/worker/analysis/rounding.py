"""Tells a wrong program from one that only rounds differently.

An integer kernel may round a value near a tie the other way than the quantized graph does. One such step stays one
step in a shallow network, and spreads to every output in a deep one, so no fixed tolerance suits both. Instead the
quantized graph is run several more times with its roundings nudged. That shows how far rounding alone can move each
part of each output, on these very samples, and the program gets a few times that much.
"""

import heapq
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.facts.numerics import Deviation
from qpipe.facts.operators import MATRIX_PRODUCTS
from qpipe.worker.analysis import batches, scoring
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.ir import eager, floats, graphs, qdq
from qpipe.worker.quantize import dynamic

_VARIANTS = ("up", "down", "random")
_TIE = 0.01
"""This many quantization steps settle every exact tie one way, as a kernel's rounding mode does."""
MARGIN = 3
_ARITHMETIC = MATRIX_PRODUCTS | {"add", "sub", "mul", "sum", "mean", "avg_pool2d", "adaptive_avg_pool2d"}
_INTERPOLATED = 16
"""Any other 16-bit operator is taken for an interpolating table, which may be off by this many steps."""
_FINEST_STEP = 2**-11
"""Float kernels and interpolated 16-bit tables are no more exact than this share of an output's peak."""
_FINEST_BESIDE_AN_OFFSET = 2**-18
"""A float result whose values lie close together is exact to this share of its peak, which is its last bits."""
_FEW_SAMPLES = 24
"""More samples than this make no allowance tighter, since a kernel's own bias does not average out."""


def _nudge(quantize: Node, variant: str, generator: torch.Generator) -> eager.Tap:
    scale, dtype = qdq.encoding(quantize).scale, qdq.encoding(quantize).dtype
    producer = graphs.source(quantize)
    producer = graphs.source(producer) if graphs.clamp_bounds(producer) else producer
    # Matrix products accumulate exactly and round once. Other kernels round intermediate values too.
    steps = 0.05 if graphs.is_call(producer, *MATRIX_PRODUCTS) else 0.25
    if producer.op != "call_function" or graphs.moves_data(producer):
        steps = _TIE
    elif dtype == torch.int16 and not (graphs.is_call(producer, *_ARITHMETIC) or qdq.is_dequantize(producer)):
        steps = _INTERPOLATED

    def nudge(x: Tensor) -> Tensor:
        if variant == "random":
            return x + torch.empty(x.shape).uniform_(-steps * scale, steps * scale, generator=generator)
        return x + (_TIE if variant == "up" else -_TIE) * float(scale)

    return nudge


def _nudge_rows(variant: str, generator: torch.Generator) -> eager.Tap:
    def nudge(x: Tensor) -> Tensor:
        if variant == "random":
            return x + torch.empty(x.shape).uniform_(-_TIE, _TIE, generator=generator) * dynamic.steps(x)
        return x + (_TIE if variant == "up" else -_TIE) * dynamic.steps(x)

    return nudge


def output_step(output: Node) -> float:
    while graphs.moves_data(output):
        output = graphs.source(output)
    return float(qdq.encoding(output).scale) if qdq.is_dequantize(output) and qdq.has_encoding(output) else 0.0


def record(quantized: GraphModule, samples: Series, folder: Path) -> list["Nudged"]:
    """Stores the outputs of the nudged graphs beside the quantized graph's, and returns those graphs."""
    has_roundings = eager.activation_quantizers(quantized) or dynamic.roundings(quantized)
    variants = [Nudged(quantized, variant) for variant in _VARIANTS if has_roundings]
    for nudged in variants:
        Series.write(folder / nudged.variant, nudged.run(nudged.module, samples))
    results = Series(folder / "quantized")
    steps = [_output_step_size(node, results, index) for index, node in enumerate(graphs.outputs(quantized))]
    for index, moved in _moved_by_one_code(quantized, samples, results).items():
        steps[index] = steps[index].maximum(moved)
    Series.write(folder / "steps", [steps])
    return variants


class Nudged:
    """Copies the quantized graph, with each of its roundings nudged up, down or at random."""

    def __init__(self, quantized: GraphModule, variant: str) -> None:
        self.variant, self._generator = variant, torch.Generator()
        taps = {node: _nudge(node, variant, self._generator) for node in eager.activation_quantizers(quantized)}
        taps |= dict.fromkeys(dynamic.roundings(quantized), _nudge_rows(variant, self._generator))
        self.module = eager.tapped(quantized, taps)

    def run(self, module: GraphModule, samples: Iterable[eager.Sample]) -> Iterator[eager.Sample]:
        """Runs the nudged graph or a fork of it. A sample gets the same noise wherever it stands among the others."""

        def seeding(sample: eager.Sample) -> eager.Sample:
            self._generator.manual_seed(seed_of(sample))
            return sample

        return eager.run(module, map(seeding, samples))


def seed_of(tensors: Iterable[Tensor]) -> int:
    return sum(zlib.crc32(x.numpy().tobytes()) for x in tensors)


def step_size(node_step: float, values: Tensor) -> float:
    """Returns the scale, unless that is finer than kernels are exact."""
    finite = values.double().nan_to_num(0, 0, 0) if values.numel() else torch.zeros(())
    peak, span = float(finite.abs().max()), float(finite.max() - finite.min())
    size = peak if node_step or not span else min(peak, span)
    return max(node_step, size * _FINEST_STEP, peak * _FINEST_BESIDE_AN_OFFSET, 1e-30)


def _output_step_size(node: Node, results: Series, output: int) -> Tensor:
    finite = (x.double().nan_to_num(0, 0, 0) for (x,) in batches.of_output(output, results) if x.numel())
    ends = [float(end) for x in finite for end in x.aminmax()]
    return torch.tensor(step_size(output_step(node), torch.tensor(ends)), dtype=torch.float64)


def _moved_by_one_code(quantized: GraphModule, samples: Series, results: Series) -> dict[int, Tensor]:
    """Measures how far one code moves each element of the outputs that `output-scales` has made end in float."""
    ends = {at: node for at, node in enumerate(graphs.outputs(quantized)) if floats.is_kept(node)}
    tails = (graphs.reachable(node, lambda x: x.all_input_nodes if floats.is_kept(x) else []) for node in ends.values())
    last = [x for tail in tails for x in tail if qdq.is_dequantize(x) and qdq.has_encoding(x)]
    if not last:
        return {}
    shifts = {node: _shift(qdq.encoding(node).scale) for node in last}
    moved = dict.fromkeys(ends, torch.zeros((), dtype=torch.float64))
    with batches.spooled(eager.run(eager.with_results_tapped(quantized, shifts), samples)) as shifted:
        for at in ends:
            for pair in batches.of_output(at, results, shifted):
                distance = scoring.difference(*pair).abs().nan_to_num(posinf=0)
                moved[at] = moved[at].maximum(distance.max() if results.varies(at) else distance.amax(0))
    return moved


def _shift(step: float) -> eager.Tap:
    return lambda x: x + step


def _runs(folder: Path) -> list[Series]:
    """Opens the quantized graph's outputs, then each nudged graph's. A graph that rounds nothing is its own variant."""
    variants = [name for name in _VARIANTS if (folder / name).exists()] or ["quantized"]
    return [Series(folder / name) for name in ("quantized", *variants)]


def worst_deviation(folder: Path, actual: Series, output: int, rows: Sequence[int]) -> tuple[Deviation, float]:
    """Returns the part furthest beyond what rounding explains, and the share of the output's size that it explains.

    `rows` are the numbers of the samples that `actual` has the outputs for.
    """
    (step,), distances = Series(folder / "steps").select(places=[output])[0], _Distances(rows)
    quantized, *variants = (run.select(rows) for run in _runs(folder))
    for expected, *others in batches.of_output(output, quantized, actual, *variants):
        compared = (torch.zeros_like(expected), *others)
        distances.add(torch.stack([(scoring.difference(expected, x).abs() / step).clamp(max=1e9) for x in compared]))
    if not distances.elements:
        return Deviation(where="in an empty output", steps=0, rounding=1), 0
    return max(distances.parts(), key=lambda part: part.steps / part.rounding), distances.explained_share()


class _Distances:
    """Accumulates how far the program and each nudged graph are from the quantized graph, in quantization steps."""

    def __init__(self, rows: Sequence[int]) -> None:
        self.elements, self._rows = 0, rows
        self._size = self._largest_nudged = 0.0
        self._largest: tuple[float, str] = -1, ""
        self._sums = torch.zeros((), dtype=torch.float64)
        self._slices = batches.SliceMeans()
        self._samples: list[tuple[float, float, int]] = []
        """Each sample has the program's mean, the largest of the nudged graphs' means, and its number of elements."""

    def add(self, distances: Tensor) -> None:
        """Adds the distances of zero, of the program and of each nudged graph, as `[runs, samples, *shape]`."""
        sizes, runs, count = distances[0], distances[1:], distances.shape[1]
        if not sizes.numel():
            self._samples += [(0, 0, 1)] * count
            return
        if (largest := float(runs[0].max())) > self._largest[0]:
            sample, *element = (int(index) for index in torch.unravel_index(runs[0].argmax(), sizes.shape))
            self._largest = largest, f"at {element} in sample {self._rows[len(self._samples) + sample]}"
        self._largest_nudged = max(self._largest_nudged, float(runs[1:].max()))
        means = runs.reshape(len(runs), count, -1).mean(2)
        self._samples += zip(means[0].tolist(), means[1:].amax(0).tolist(), [sizes[0].numel()] * count, strict=True)
        self._slices.add(runs)
        self._sums, self._size = self._sums + runs.flatten(1).sum(1), self._size + float(sizes.sum())
        self.elements += sizes.numel()

    @property
    def _usual(self) -> float:
        return float(self._sums[1:].max()) / self.elements

    def _allowed(self, usual: Any, elements: Any) -> Any:
        """Returns the limit for a mean over this many elements of all samples together."""
        return _allowed(usual, elements * min(1, _FEW_SAMPLES / len(self._samples)))

    def explained_share(self) -> float:
        allowed: float = self._allowed(self._usual, self.elements)
        return allowed / max(self._size / self.elements, allowed)

    def parts(self) -> Iterator[Deviation]:
        """Yields the worst element, the whole, the worst sample, and the worst slice along each axis."""
        steps, where = self._largest
        yield Deviation(where=where, steps=steps, rounding=_allowed_at_most(self._largest_nudged))
        mean = float(self._sums[0]) / self.elements
        yield Deviation(where="on average", steps=mean, rounding=self._allowed(self._usual, self.elements))
        yield self._worst_sample()
        for axis, means, elements in self._slices.by_axis():
            limits = self._allowed(means[1:].amax(0).clamp(min=self._usual), elements)
            index = int((means[0] / limits).argmax())
            where = f"on average at index {index} of axis {axis}"
            yield Deviation(where=where, steps=float(means[0, index]), rounding=float(limits[index]))

    def _worst_sample(self) -> Deviation:
        """Allows each sample what the most sensitive few have shown, since the nudges miss a tie in some."""
        shown = heapq.nlargest(_FEW_SAMPLES, (nudged for _, nudged, _ in self._samples))
        usual = max(self._usual, shown[-1] if len(self._samples) > _FEW_SAMPLES else 0)
        limits = [_allowed(max(nudged, usual), elements) for _, nudged, elements in self._samples]
        at = max(range(len(limits)), key=lambda index: self._samples[index][0] / limits[index])
        return Deviation(
            where=f"on average in sample {self._rows[at]}", steps=self._samples[at][0], rounding=limits[at]
        )


def nudged_outputs(folder: Path, output: int) -> tuple[Tensor, Tensor]:
    """Returns an output of the quantized graph by sample, and of the nudged graphs by variant and sample."""
    expected, *nudged = (run.select(places=[output]).stacked(_FEW_SAMPLES)[0] for run in _runs(folder))
    return expected, torch.stack(nudged)


def furthest(folder: Path, output: int) -> float:
    """Returns the largest error of any one element of an output that rounding can explain, as a real value."""
    (step,), largest = Series(folder / "steps").select(places=[output])[0], 0.0
    for expected, *nudged in batches.of_output(output, *_runs(folder)):
        moves = (scoring.difference(expected, x).abs().nan_to_num(0, 0, 0) / step for x in nudged)
        largest = max([largest, *(float(move.max()) for move in moves if move.numel())])
    return float(step.max()) * _allowed_at_most(largest)


def _allowed_at_most(largest: float) -> float:
    return MARGIN * largest + 3


def _allowed(usual: Any, elements: Any) -> Any:
    return MARGIN * usual + 0.15 + 2 / elements**0.5  # the mean of a few elements is itself noisy
