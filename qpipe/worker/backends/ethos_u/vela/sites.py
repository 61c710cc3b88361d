"""Describes a fix for one of Vela's faults by the sites where its pattern occurs."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import ClassVar

from qpipe.fixes import Context, Pass
from qpipe.worker.backends.ethos_u.vela import rewrites
from qpipe.worker.backends.ethos_u.vela.compilation import Compilation, Site
from qpipe.worker.backends.tosa.graph import Block, Operator

ASSEMBLING = ("CONCAT", "PAD", "TILE")
"""Vela has the producers of their operands write straight into the result, each at its offset."""
ACTIVATIONS = ("CLAMP", "TABLE")
CONVOLUTIONS = ("CONV2D", "CONV3D", "DEPTHWISE_CONV2D", "TRANSPOSE_CONV2D")
REDUCTIONS = ("REDUCE_MAX", "REDUCE_MIN", "REDUCE_SUM", "ARGMAX")


class VelaFix(Pass[Compilation]):
    point = "vela"
    targets: ClassVar[tuple[str, ...]] = ("ethos-u",)
    satisfies = "npu-mismatch"


class SiteFix(VelaFix):
    """Its pattern may be wide, since a site is rewritten only if Vela gets it wrong."""

    always: ClassVar[bool] = False
    """A trial may miss its fault, so each site gets the first of its rewrites without one."""

    def apply(self, compilation: Compilation, context: Context) -> Iterable[str]:
        compilation.propose(self.name, self.sites(compilation.trials.block), always=self.always)
        return ()

    @abstractmethod
    def sites(self, block: Block) -> Iterator[Site]: ...


class CopyFix(SiteFix):
    """Keeps two operators apart with a copy of the tensor between them, where Vela would get the pair wrong."""

    def sites(self, block: Block) -> Iterator[Site]:
        for reader in block.computations:
            for position in rewrites.copyable_operands(block, reader):
                if (producer := source(block, reader.inputs[position])) and self.is_risky(block, producer, reader):
                    yield copied(reader, position)

    @abstractmethod
    def is_risky(self, block: Block, producer: Operator, reader: Operator) -> bool: ...


def source(block: Block, name: str) -> Operator | None:
    """Finds the operator that makes a tensor, behind any that only give it another shape."""
    operator = block.producers.get(name)
    return source(block, operator.inputs[0]) if operator and only_reshapes(block, operator) else operator


def only_reshapes(block: Block, operator: Operator) -> bool:
    if operator.op != "TRANSPOSE":
        return operator.op == "RESHAPE"
    shape = block.tensors[operator.inputs[0]].shape
    order = [axis for axis in operator.attributes["perms"] if shape[axis] > 1]
    return order == sorted(order)


def is_op(operator: Operator | None, *ops: str) -> bool:
    return operator is not None and operator.op in ops


def narrows(block: Block, operator: Operator) -> bool:
    """Tells whether this is the rescale that ends a layer."""
    return operator.op == "RESCALE" and not block.holds_codes(operator.inputs[0])


def widens(block: Block, operator: Operator) -> bool:
    """Tells whether this is the rescale that begins a layer."""
    return operator.op == "RESCALE" and not block.holds_codes(operator.output)


def reduces(block: Block, operator: Operator) -> bool:
    """Tells whether a reduction begins with this operator."""
    work = block.readers(operator.output) if widens(block, operator) else [operator]
    return any(x.op in REDUCTIONS for x in work)


def core(block: Block, operator: Operator) -> Operator:
    """Finds the operator that does the work in the layer that this one ends."""
    return (narrows(block, operator) and source(block, operator.inputs[0])) or operator


def behind(block: Block, operator: Operator, *ops: str) -> Operator | None:
    """Goes back from this operator to the first layer whose core is none of `ops`."""
    found: Operator | None = core(block, operator)
    while found and found.op in ops:
        earlier = source(block, found.inputs[0])
        found = earlier and core(block, earlier)
    return found


def copied(reader: Operator, position: int) -> Site:
    return Site(reader, [rewrites.on_operands(reader, [position], kind) for kind in rewrites.COPIES])


def multiplies_depth(block: Block, operator: Operator | None) -> bool:
    return operator is not None and operator.op == "DEPTHWISE_CONV2D" and block.tensors[operator.inputs[1]].shape[3] > 1
