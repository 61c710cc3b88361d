"""Tells a wrong choice, such as an index or a mask, from one that rounding has changed.

A choice may differ from the quantized graph's only where its scores are near a tie. So the scores are moved by as much
as the nudged runs show that rounding can move them, and the choice is made again.
"""

import math
from collections.abc import Container, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.facts.numerics import Deviation
from qpipe.worker.analysis import batches, choices, scoring
from qpipe.worker.analysis.rounding import MARGIN, Nudged, output_step, seed_of, step_size
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.ir import eager, graphs, sizes

_DRAWS = 16


def record(
    quantized: GraphModule, variants: list[Nudged], samples: Series, folder: Path, but: Container[int] = ()
) -> None:
    for index, output in enumerate(graphs.outputs(quantized)):
        if choices.is_choice(output) and index not in but:
            Series.write(folder / f"bounds-{index}", _bounds(quantized, variants, output, samples))


def _bounds(
    quantized: GraphModule, variants: list[Nudged], output: Node, samples: Series
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields the least and the greatest value of a choice, as its scores move by all that rounding explains."""
    decide, sources = choices.decision(output)
    scores = set(choices.scores(quantized, output))
    revealing, generator = eager.revealing(quantized, sources), torch.Generator()
    runs = [variant.run(eager.revealing(variant.module, sources), samples) for variant in variants]

    largest = {at: 0.0 for at, node in enumerate(sources) if node in scores and _elements(node)}
    for exact, *nudged in zip(eager.run(revealing, samples), *runs, strict=True) if runs else ():
        for at in largest:
            moves = (scoring.difference(exact[at], other[at]).abs().nan_to_num(posinf=0) for other in nudged)
            largest[at] = max(largest[at], *(float(move.max()) for move in moves))

    bits = max((_elements(sources[at]).bit_length() for at in largest), default=0)
    for values in eager.run(revealing, samples):
        generator.manual_seed(seed_of(values))
        reach = {at: MARGIN * largest[at] + 2 * step_size(output_step(sources[at]), values[at]) for at in largest}
        low = high = decide(*values)[0].double()
        for directions in zip(*(_directions(values[at], bits, generator) for at in reach), strict=True):
            shifts = dict(zip(reach, directions, strict=True))
            moved = decide(*(x + shifts[at] * reach[at] if at in reach else x for at, x in enumerate(values)))[0]
            low, high = low.minimum(moved), high.maximum(moved)
        if choices.is_index(output):  # once it is in doubt, a third place may be as near as the two that were drawn
            low, high = low.masked_fill(low != high, -graphs.INFINITY), high.masked_fill(low != high, graphs.INFINITY)
        yield low, high


def _elements(node: Node) -> int:
    return math.prod(sizes.greatest(graphs.value(node)))


def _directions(scores: Tensor, bits: int, generator: torch.Generator) -> Iterator[Tensor]:
    """Moves all scores together by degrees, then each against each other by a bit of their indices, then at random."""
    yield from torch.linspace(-1, 1, _DRAWS)
    places = torch.arange(scores.numel()).view(scores.shape)
    for bit in range(bits):
        signs = 2 * (places >> bit & 1) - 1
        yield from (signs, -signs)
    for _ in range(_DRAWS):
        yield 2 * torch.randint(2, scores.shape, generator=generator) - 1


def bounds(folder: Path, output: int) -> Series:
    """Opens the least and the greatest value that rounding can give each element of a choice, by sample."""
    return Series(folder / f"bounds-{output}")


def worst_deviation(folder: Path, actual: Series, output: int, rows: Sequence[int]) -> tuple[Deviation, float]:
    """Returns the first element that rounding cannot explain, and the share of elements that it leaves wide open."""
    quantized = Series(folder / "quantized")
    ends = [float(end) for (x,) in batches.of_output(output, quantized) if x.numel() for end in x.double().aminmax()]
    span, worst, undecided, total = max(ends, default=0) - min(ends, default=0), None, 0, 0
    sides = quantized.select(rows, [output]), actual.select(places=[output]), bounds(folder, output).select(rows)
    for index, (expected,), (result,), (low, high) in zip(rows, *sides, strict=True):
        wanted, got = expected.double(), result.double()
        is_open = high - low > span / 4
        undecided, total = undecided + int(is_open.sum()), total + is_open.numel()
        if not worst and len(wrong := ((got != wanted) & ((got < low) | (got > high))).nonzero()):
            at = tuple(wrong[0].tolist())
            steps, explained = (abs(float(x[at] - wanted[at])) for x in (got, got.clamp(low, high)))
            worst = Deviation(where=f"at {list(at)} in sample {index}", steps=steps, rounding=explained)
    return worst or Deviation(where="anywhere", steps=0, rounding=0), undecided / max(total, 1)
