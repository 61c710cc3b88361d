"""Constant factors that the smallest 16-bit scale is too coarse for."""

from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import graphs, patterns
from qpipe.worker.quantize import observers, ranges

_TOLERANCE = 1e-3
_LEAST = 2**-20


class SmallFactors(Fix):
    """Gives a small constant factor a 16-bit scale of which it is a whole multiple.

    Observers choose no 16-bit scale below 2^-12. The mean in a LayerNorm of 384 channels is a sum times 1/384, which
    is then 3% off, in every norm and always the same way. Its code stays as small as it was, since the product of a
    sum and a full-scale code can overflow.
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
            if is_factor and observer.min_val == observer.max_val and (size := abs(float(observer.max_val))) > _LEAST:
                scale, zero_point = observer.calculate_qparams()
                code = max(round(size / float(scale)), 1)
                if abs(code * float(scale) - size) > _TOLERANCE * size:
                    ranges.pin(observer, torch.full_like(scale, size / code), zero_point)
                    yield readers[0]
