from collections.abc import Iterator

from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Fix
from qpipe.worker.ir import graphs, patterns
from qpipe.worker.quantize import observers


class ClampedRange(Fix):
    """Narrows a tensor's quantization range to what a later ReLU, or any other clamp, lets through.

    A quantizer does this only where it fuses the two, as with a convolution and the ReLU just after it. Elsewhere, as
    after a residual sum, a concatenation or a max pool, half of the integers stand for negative values that nothing
    reads, and the ReLU's result inherits the coarse scale.

    It leaves alone the ranges of integer inputs and outputs, whose scales firmware may have compiled in.
    """

    name = "clamped-range"
    kind = "refinement"
    point = "prepared"
    satisfies = "quantization-error"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node]:
        ports, fixed = observers.at_coded_ports(module), graphs.constants(module)
        for observer, places in observers.groups(module).items():
            if not observers.is_calibrated(observer) or not ports.isdisjoint(places):
                continue
            clamped = {x: bounds for x in places if x not in fixed and (bounds := patterns.bounds_that_matter(x))}
            for place, bounds in clamped.items():
                observers.limit(place, *bounds)
            if clamped:
                yield graphs.unobserved(min(clamped))
