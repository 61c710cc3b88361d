from qpipe.worker.backends.tosa.builder import TosaBuilder
from qpipe.worker.backends.tosa.graph import Operator
from qpipe.worker.backends.tosa.rewriting import TosaPass


class OperandOrder(TosaPass):
    """Swaps the operands of each sum and product of two tensors of one shape.

    Vela computes the branches before such an operator in the order of its operands. That decides which tensors are held
    meanwhile, and which layer's weights can be fetched during another's work.
    """

    name = "operand-order"
    targets = ("ethos-u",)
    searched = True

    def replacement(self, build: TosaBuilder, operator: Operator) -> str | None:
        if operator.op not in ("ADD", "MUL"):
            return None
        first, second, *others = operator.inputs
        if (
            first == second
            or build.shape(first) != build.shape(second)
            or any(map(build.block.is_constant, (first, second)))
        ):
            return None
        return build.again(operator, [second, first, *others])
