from collections.abc import Iterator

from qpipe.worker.backends.ethos_u.vela import sites
from qpipe.worker.backends.ethos_u.vela.compilation import Site
from qpipe.worker.backends.ethos_u.vela.rewrites import Rewrite
from qpipe.worker.backends.ethos_u.vela.sites import SiteFix
from qpipe.worker.backends.tosa.builder import TosaBuilder
from qpipe.worker.backends.tosa.graph import Block, Operator
from qpipe.worker.backends.tosa.rewriting import shifted, whole_factor

_FIXED_FACTOR = 1 << 14


class SummandScales(SiteFix):
    """Scales both operands of a 16-bit sum up, until the larger factor is the one that the U55 and U65 have built in.

    With two unequal factors, the NPU multiplies one operand by 16,384 whatever its register says. Vela asks for that
    whenever both factors are small whole numbers, as when one operand's scale is exactly half the other's.
    """

    name = "summand-scales"
    targets = ("u55",)

    def sites(self, block: Block) -> Iterator[Site]:
        for operator in block.computations:
            if sites.narrows(block, operator) and _spare_bits(block, operator):
                yield Site(operator, [Rewrite(operator.output, _scaled_up, "larger factors for a sum")])


def _spare_bits(block: Block, end: Operator) -> int:
    """Whole factors round nothing, so doubling them and halving the result changes nothing."""
    total = block.producers.get(end.inputs[0])
    if not (total and total.op in ("ADD", "SUB")):
        return 0
    first, second = (whole_factor(block, name) for name in total.inputs)
    if not (first and second) or first == second or _FIXED_FACTOR % max(first, second):
        return 0
    return (_FIXED_FACTOR // max(first, second)).bit_length() - 1


def _scaled_up(build: TosaBuilder, end: Operator) -> str:
    block, bits = build.block, _spare_bits(build.block, end)
    total = block.producers[end.inputs[0]]
    summands = [shifted(build, x, x.inputs[0], -bits) for x in map(block.producers.__getitem__, total.inputs)]
    return shifted(build, end, build.again(total, summands), bits)
