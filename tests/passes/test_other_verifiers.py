"""The verifiers of TOSA graphs and of finished programs refuse what a faulty pass would leave."""

from dataclasses import replace

import pytest

from qpipe.worker.backends.tosa.rewriting import TosaModule
from qpipe.worker.passes.program import EditableProgram
from qpipe.worker.pte.arena import ArenaPlan
from qpipe.worker.pte.file import Pte
from tests.npu.support import graph_of
from tests.support import PTE

BROKEN = {
    "before its definition": lambda block: replace(block, operators=block.operators[::-1]),
    "defined twice": lambda block: replace(block, operators=(*block.operators, block.operators[-1])),
    "outputs have changed": lambda block: replace(block, outputs=block.inputs),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_tosa_graph_is_refused(message):
    module = TosaModule(graph_of(lambda f: f.conv(f.input(1, 4, 4, 3), 8)).serialized())
    module.verify()
    module.block = BROKEN[message](module.block)
    with pytest.raises(AssertionError, match=message):
        module.verify()


def test_live_tensors_that_share_memory_are_refused():
    program = EditableProgram(Pte((PTE / "convnet_m4_1.6.0_ok.pte").read_bytes()), segments=False)
    program.verify()
    method = program.facts.main
    ArenaPlan({}, method.arenas[1]).apply(program.plan(method.name))  # which puts every tensor at offset 0
    program.tidy()
    with pytest.raises(AssertionError, match="share memory"):
        program.verify()
