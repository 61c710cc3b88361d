from collections.abc import Iterator

from torch.fx import GraphModule

from qpipe.fixes import Context, Fix, Repaired
from qpipe.worker.ir import counters, floats


class CounterRange(Fix):
    """Keeps in float the arithmetic on an integer buffer, as in `sin(position * frequency)` or `total / count`.

    A counter goes on to values that calibration never saw, and a quantized copy of it would stick at the end of its
    range. Only the result is quantized, and the check `state` warns if that outgrows its range too.
    """

    name = "counter-range"
    satisfies = "quantization-error"

    def apply(self, module: GraphModule, context: Context) -> Iterator[Repaired]:
        floats.keep(counters.reals(module))
        for node in counters.last_reals(module):
            yield Repaired(node, "it stays in float on the CPU, since it is computed from a counter")
