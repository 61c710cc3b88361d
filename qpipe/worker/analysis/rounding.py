"""Tell a wrong program from one that rounds differently.

An integer kernel may round a value near a tie the other way than the quantized graph does. One such step stays one
step in a shallow network, and spreads to every output in a deep one, so no fixed tolerance suits both. Instead the
quantized graph is run several more times with its roundings nudged. That shows how far rounding alone can move each
part of each output, on these very samples, and the program gets a few times that much.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.facts.numerics import Deviation
from qpipe.facts.operators import MATRIX_PRODUCTS
from qpipe.worker.analysis import scoring
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.ir import eager, graphs, qdq
from qpipe.worker.quantize import dynamic

PROBES = 24
_VARIANTS = ("up", "down", "random")
_TIE = 0.01
"""In steps: enough to settle every exact tie one way, as a kernel's rounding mode does."""
MARGIN = 3
_ARITHMETIC = MATRIX_PRODUCTS | {"add", "sub", "mul", "sum", "mean", "avg_pool2d", "adaptive_avg_pool2d"}
_INTERPOLATED = 16
"""In steps: any other 16-bit operator is taken for a table, which interpolates."""
_FINEST_STEP = 2**-11
"""Of an output's peak. Float kernels and interpolated 16-bit tables are no more exact than this."""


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


def record(quantized: GraphModule, samples: Series, folder: Path) -> list[GraphModule]:
    """Keep the outputs of the nudged graphs, and give those graphs."""
    generator, variants = torch.Generator().manual_seed(0), []
    for variant in _VARIANTS:
        taps = {node: _nudge(node, variant, generator) for node in eager.activation_quantizers(quantized)}
        taps |= dict.fromkeys(dynamic.roundings(quantized), _nudge_rows(variant, generator))
        variants.append(eager.tapped(quantized, taps))
        Series.write(folder / variant, eager.run(variants[-1], samples.first(PROBES)))
    Series.write(folder / "steps", [[torch.tensor(output_step(node)) for node in graphs.outputs(quantized)]])
    return variants


def step_size(node_step: float, values: Tensor) -> float:
    """The scale, unless that is finer than kernels are exact."""
    peak = float(values.double().nan_to_num(0, 0, 0).abs().max()) if values.numel() else 0
    return max(node_step, peak * _FINEST_STEP, 1e-30)


def worst_deviation(folder: Path, floats: Series, actual: Series, output: int) -> tuple[Deviation, float]:
    """The part that is furthest beyond what rounding explains, and the share of the output's size that it explains."""
    quantized, count = Series(folder / "quantized"), min(PROBES, len(actual))
    expected = quantized.stacked(count)[output]
    step = step_size(float(Series(folder / "steps")[0][output]), expected)

    def distance(wanted: Tensor, got: Tensor) -> Tensor:
        return (scoring.difference(wanted, got).abs() / step).clamp(max=1e9)

    errors = distance(expected, actual.stacked(count)[output])
    nudged = [distance(expected, Series(folder / variant).stacked(count)[output]) for variant in _VARIANTS]

    def later_samples() -> Iterator[Deviation]:
        """These have no nudged runs, so the error of quantization itself sets the scale.

        Where sizes vary, the first are judged so too, since the zeros that fill up a short one thin out its error.
        """
        usual = max(float(variant.reshape(count, -1).mean(1).max()) for variant in nudged)
        for index in range(0 if actual.varies(output) else count, len(actual)):
            wanted = quantized[index][output]
            noise = max(usual, float(distance(wanted, floats[index][output]).mean()))
            error = float(distance(wanted, actual[index][output]).mean())
            yield Deviation(where=f"on average in sample {index}", steps=error, rounding=2 * MARGIN * noise + 2)

    if not errors.numel():
        return Deviation(where="in an empty output", steps=0, rounding=1), 0
    worst = max(itertools.chain(_parts(errors, nudged), later_samples()), key=lambda part: part.steps / part.rounding)
    allowed = _allowed(max(float(variant.mean()) for variant in nudged), errors.numel())
    return worst, allowed / max(float(distance(expected, torch.zeros_like(expected)).mean()), allowed)


def nudged_outputs(folder: Path, output: int) -> tuple[Tensor, Tensor]:
    """An output of the quantized graph by sample, and the same by variant and sample."""
    expected, *nudged = (Series(folder / name).stacked(PROBES)[output] for name in ("quantized", *_VARIANTS))
    return expected, torch.stack(nudged)


def furthest(folder: Path, output: int) -> float:
    """How far rounding can explain that any one element of an output is off, as a real value."""
    expected, nudged = nudged_outputs(folder, output)
    step = step_size(float(Series(folder / "steps")[0][output]), expected)
    moved = scoring.difference(expected.expand_as(nudged), nudged).abs().nan_to_num(0, 0, 0)
    return step * _allowed_at_most(float(moved.max()) / step if moved.numel() else 0)


def _allowed_at_most(largest: float) -> float:
    return MARGIN * largest + 3


def _allowed(usual: Any, elements: float) -> Any:
    return MARGIN * usual + 0.15 + 2 / elements**0.5  # the mean of a few elements is itself noisy


def _parts(errors: Tensor, nudged: list[Tensor]) -> Iterator[Deviation]:
    """The worst element, the whole, and the worst slice along each axis. Axis 0 counts samples."""
    sample, *element = (int(index) for index in torch.unravel_index(errors.argmax(), errors.shape))
    largest = max(float(variant.max()) for variant in nudged)
    where = f"at {element} in sample {sample}"
    yield Deviation(where=where, steps=float(errors.max()), rounding=_allowed_at_most(largest))

    overall = max(float(variant.mean()) for variant in nudged)
    yield Deviation(where="on average", steps=float(errors.mean()), rounding=_allowed(overall, errors.numel()))
    for axis, size in enumerate(errors.shape):
        means = torch.stack([x.movedim(axis, 0).reshape(size, -1).mean(1) for x in (errors, *nudged)])
        limits = _allowed(means[1:].amax(0).clamp(min=overall), errors.numel() / size)
        index = int((means[0] / limits).argmax())
        where = f"at index {index} of axis {axis - 1}" if axis else f"in sample {index}"
        yield Deviation(where=f"on average {where}", steps=float(means[0, index]), rounding=float(limits[index]))
