"""Operators that Vela expands in a shape that a reshape has changed."""

from collections.abc import Iterator

from qpipe.worker.backends.ethos_u.vela import forms, sites
from qpipe.worker.backends.ethos_u.vela.sites import Site, VelaFix
from qpipe.worker.backends.tosa.graph import Block, Operator


class StaleShape(VelaFix):
    """Gives a minimum over an axis, or a select, tensors of its own beside a reshape.

    Vela removes a reshape by giving its shape to the tensor before it. The U55's minimum and the U85's select are
    expanded into other operators later, which take their shapes from the tensors.
    """

    name = "stale-shape"
    targets = ("ethos-u",)

    def sites(self, block: Block) -> Iterator[Site]:
        def reshapes(operator: Operator | None) -> bool:
            return operator is not None and sites.only_reshapes(block, operator)

        for operator in block.computations:
            if operator.op in ("REDUCE_MIN", "SELECT"):
                for position in forms.copyable_operands(block, operator):
                    name = operator.inputs[position]
                    if any(map(reshapes, (block.producers.get(name), *block.readers(name)))):
                        yield sites.copied(operator, position)
                for reader in filter(reshapes, block.readers(operator.output)):
                    yield from (sites.copied(reader, position) for position in forms.copyable_operands(block, reader))
