"""Chooses scales at which an input or a constant is quantized without any rounding."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import HistogramObserver

from qpipe.fixes import Context, Fix, Repaired
from qpipe.worker.ir import graphs, patterns
from qpipe.worker.quantize import observers, ranges

_STEPS = 255
_FEWEST_LEVELS = 16
"""So many values do not lie on a grid by chance."""
_GRID_TOLERANCE = 0.01
"""A value may lie this share of a step off the grid."""
_FACTOR_TOLERANCE = 1e-3
_LEAST_FACTOR = 2**-20


class InputGrid(Fix):
    """Gives an input the scale of the grid that its samples lie on, so that quantizing it loses nothing.

    The readings of an 8-bit converter, pixels over 255 and stored int8 features take only multiples of one step. Any
    other scale rounds them again. That costs most where one value, such as that of silence, comes very often, since its
    errors add up.

    It leaves alone the ranges of `minmax` and `percentile` observers, and those of integer inputs, whose scales
    firmware may have compiled in.
    """

    name = "input-grid"
    kind = "refinement"
    point = "calibrated"
    satisfies = "quantization-error"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Repaired]:
        ports, inputs = observers.at_coded_ports(module), module.graph.find_nodes(op="placeholder")
        for observer, places in observers.groups(module).items():
            first, *others = map(graphs.source, places)
            is_copied = all(graphs.moves_data(x) and set(x.all_input_nodes) <= {*places} for x in others)
            is_free = type(observer) is HistogramObserver and observer.dtype == torch.int8 and ports.isdisjoint(places)
            if first in inputs and is_copied and is_free:
                levels = _levels(sample[inputs.index(first)] for sample in context.samples())
                if levels is not None and (step := _step(levels)):
                    ranges.pin(observer, *_encoding(levels, step))
                    yield Repaired(first, f"its values are multiples of {step:.4g}")


def _levels(samples: Iterator[Tensor]) -> Tensor | None:
    """Lists the distinct values and zero, if codes can tell them all apart."""
    levels = torch.zeros(1)
    for sample in samples:
        if len(levels := torch.cat([levels, sample.flatten()]).unique()) > _STEPS + 1:
            return None
    return levels.double() if len(levels) >= _FEWEST_LEVELS else None


def _step(levels: Tensor) -> float | None:
    span = float(levels[-1] - levels[0])
    if not (count := span / float(levels.diff().min())) < _STEPS + 0.5:
        return None
    multiples = levels / (step := span / round(count))
    return step if (multiples - multiples.round()).abs().max() < _GRID_TOLERANCE else None


def _encoding(levels: Tensor, step: float) -> tuple[Tensor, Tensor]:
    """Gives the scale and the zero point. Codes that are left over go to the ends that are not zero."""
    below, above = round(-float(levels[0]) / step), round(float(levels[-1]) / step)
    spare = _STEPS - below - above
    if below:
        below += spare // 2 if above else spare
    return torch.tensor([step]), torch.tensor([below - 128], dtype=torch.int32)


class SmallFactors(Fix):
    """Gives a small constant factor a 16-bit scale of which it is a whole multiple.

    Calibration chooses no 16-bit scale below 2^-12. The mean in a LayerNorm of 384 channels is a sum times 1/384, which
    is then 3% off, in every norm and always the same way. Its integer stays as small as it was, since the product of a
    sum and a full-scale integer can overflow.
    """

    name = "small-factors"
    kind = "refinement"
    point = "calibrated"
    satisfies = "quantization-error"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        fixed = graphs.constants(module)
        for observer, places in observers.groups(module).items():
            if not (observers.is_calibrated(observer) and observer.dtype == torch.int16 and fixed.issuperset(places)):
                continue
            readers = [reader for place in places for reader in patterns.readers(place)]
            is_factor = readers and all(graphs.is_call(reader, "mul") for reader in readers)
            if (
                is_factor
                and observer.min_val == observer.max_val
                and (size := abs(float(observer.max_val))) > _LEAST_FACTOR
            ):
                scale, zero_point = observer.calculate_qparams()
                code = max(round(size / float(scale)), 1)
                if abs(code * float(scale) - size) > _FACTOR_TOLERANCE * size:
                    ranges.pin(observer, torch.full_like(scale, size / code), zero_point)
                    yield readers[0]
