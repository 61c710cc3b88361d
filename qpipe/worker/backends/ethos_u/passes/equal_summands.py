import tosa_serializer as ts

from qpipe.worker.backends.tosa.builder import TosaBuilder
from qpipe.worker.backends.tosa.graph import Block, Operator
from qpipe.worker.backends.tosa.rewriting import TosaPass, only_source, shifted, whole_factor

_FACTOR_BITS = 19
"""ExecuTorch shifts the 8-bit operand that has the larger scale so far left."""


class EqualSummands(TosaPass):
    """Adds or subtracts two 8-bit tensors that have one scale without first scaling them up.

    The U55 and U65 have only 16 bits for a factor that both operands share. Vela does a larger one apart, in four more
    operations on 32 bits.
    """

    name = "equal-summands"
    targets = ("u55",)

    def replacement(self, build: TosaBuilder, operator: Operator) -> str | None:
        block = build.block
        total = block.producers.get(operator.inputs[0]) if operator.op == "RESCALE" else None
        if not (total and total.op in ("ADD", "SUB") and only_source(block, total.output, total.op)):
            return None
        summands = [x for x in map(block.producers.get, total.inputs) if x and _only_shifts(block, x)]
        # A second rounding depends on the shift.
        is_plain = operator.attributes["rounding_mode"] == ts.RoundingMode.SINGLE_ROUND
        if len(summands) < 2 or not is_plain or min(block.values(operator.inputs[2])) < _FACTOR_BITS + 2:
            return None
        codes = [shifted(build, x, x.inputs[0], _FACTOR_BITS) for x in summands]
        return shifted(build, operator, build.again(total, codes), -_FACTOR_BITS)


def _only_shifts(block: Block, operator: Operator) -> bool:
    return (
        whole_factor(block, operator.output) == 1 << _FACTOR_BITS and block.tensors[operator.inputs[0]].dtype == "int8"
    )
