from collections.abc import Iterator

from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import HistogramObserver

from qpipe.facts.operators import LOGARITHMS
from qpipe.fixes import Context, Fix
from qpipe.worker.ir import floats, graphs
from qpipe.worker.quantize import observers, ranges

_HEADROOM = 1 / 16
"""Features that span 100 dB get 6 dB with this share."""


class LogarithmRange(Fix):
    """Gives the features of a front end all of their range, and room for louder sounds than calibration had.

    The histogram observer trims values that are rare. In the logarithm of a spectrum those are the peaks, which say the
    most. It leaves alone the ranges of `minmax` and `percentile` observers.
    """

    name = "logarithm-range"
    kind = "refinement"
    point = "calibrated"
    satisfies = "quantization-error"
    after = ("range-margin",)

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        if not any(map(floats.is_kept, graphs.calls(module, *LOGARITHMS))):
            return
        for observer, places in observers.groups(module).items():
            features = [x for x in map(graphs.source, places) if _follows_a_logarithm(x)]
            if features and type(observer) is HistogramObserver:
                low, high = float(observer.min_val), float(observer.max_val)
                ranges.choose(observer, low, high + _HEADROOM * (high - low))
                yield features[0]


def _follows_a_logarithm(node: Node) -> bool:
    stretch = graphs.reachable(node, lambda x: x.all_input_nodes if floats.is_kept(x) else [])
    return any(graphs.is_call(x, *LOGARITHMS) and floats.is_kept(x) for x in stretch)
