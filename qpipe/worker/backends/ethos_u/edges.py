"""Measures what a partition pays for taking and giving tensors with their channels first."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from qpipe.errors import StageError
from qpipe.facts.program import EdgeTransposes
from qpipe.worker.backends.ethos_u.interpreter.blob import Blob
from qpipe.worker.backends.ethos_u.vela.compiler import Stream, Vela
from qpipe.worker.backends.ethos_u.vela.rewrites import Rewrite, rewritten
from qpipe.worker.backends.tosa.builder import TosaBuilder
from qpipe.worker.backends.tosa.graph import Block, Graph, Operator
from qpipe.worker.backends.tosa.rewriting import TosaModule
from qpipe.worker.passes.manager import PassManager

_IN_ANY_ORDER = ("RESCALE", "PAD", "SLICE", "CLAMP", "TABLE")


@contextmanager
def weighing(vela: Vela, graph: bytes, passes: PassManager) -> Iterator[Callable[[Stream], EdgeTransposes | None]]:
    """Has Vela estimate meanwhile the graph with a reshape for each such transpose, which is wrong but free."""
    whole = Graph.read(graph)
    block = whole.main
    inputs = {at: x for at, name in enumerate(block.inputs) if (x := _after(block, name))}
    outputs = {at: x for at, name in enumerate(block.outputs) if (x := _before(block, name))}
    if not (inputs or outputs):
        yield lambda _: None
        return

    def transposes(stream: Stream) -> EdgeTransposes | None:
        try:
            without = estimated()
        except StageError:
            return None
        return EdgeTransposes(
            inputs=list(inputs),
            outputs=list(outputs),
            cycles=stream.estimate.cycles - without.estimate.cycles,
            ram_bytes=_ram(stream) - _ram(without),
        )

    rewrites = [Rewrite(x.output, _reshaped, "") for x in (*inputs.values(), *outputs.values())]
    module = TosaModule(rewritten(whole, rewrites).serialized())
    PassManager(passes.passes, passes.context).run("compiled", module)  # whose record is of no interest
    with vela.estimating(module.serialized()) as estimated:
        yield transposes


def _ram(stream: Stream) -> int:
    return Blob.read(stream.blob).scratch_bytes + stream.estimate.fast_scratch_bytes


def _reshaped(build: TosaBuilder, transpose: Operator) -> str:
    return build.reshape(transpose.inputs[0], build.shape(transpose.output))


def _after(block: Block, name: str) -> Operator | None:
    if len(readers := block.readers(name)) != 1:
        return None
    if readers[0].op in _IN_ANY_ORDER:
        return _after(block, readers[0].output)
    rank = len(block.tensors[name].shape)
    return readers[0] if _transposes(readers[0], [0, *range(2, rank), 1]) else None


def _before(block: Block, name: str) -> Operator | None:
    if not (maker := block.producers.get(name)):
        return None
    if maker.op in _IN_ANY_ORDER:
        return _before(block, maker.inputs[0])
    rank = len(block.tensors[name].shape)
    return maker if _transposes(maker, [0, rank - 1, *range(1, rank - 1)]) else None


def _transposes(operator: Operator, order: list[int]) -> bool:
    return operator.op == "TRANSPOSE" and len(order) > 2 and list(operator.attributes["perms"]) == order
