"""The verifier catches each broken invariant, and the pass manager runs it after a pass."""

import pytest
import torch
from torch import nn

from qpipe.fixes import Context
from qpipe.worker.ir import graphs, qdq, rewrite, verifier
from qpipe.worker.passes import loading
from qpipe.worker.passes.manager import VERIFY, PassManager
from tests.passes.support import exported, layer


@pytest.fixture
def module():
    """Gives a linear layer with a Q and a DQ before it."""
    graph = exported(*layer(nn.Linear(4, 2), (1, 4)))
    node = linear(graph)
    node.update_arg(0, qdq.round_trip(graphs.source(node), qdq.Encoding(0.5, 0, -128, 127, torch.int8), node))
    rewrite.fill_values(graph)
    return graph


def linear(module):
    return graphs.calls(module, "linear")[0]


def dq(module):
    return graphs.source(linear(module))


def q(module):
    return graphs.source(dq(module))


def store_weight(module, tensor):
    module.get_submodule("parts.0").weight = nn.Parameter(tensor, requires_grad=False)


BREAKS = {
    "use before definition": (lambda x: linear(x).append(dq(x)), "used before it has been defined"),
    "missing attribute": (lambda x: setattr(linear(x).args[1], "target", "gone"), "nonexistent attribute"),
    "stale shape of a weight": (lambda x: store_weight(x, torch.zeros(2, 3)), "misdescribes its tensor"),
    "stale type of a weight": (lambda x: store_weight(x, torch.zeros(2, 4).char()), "misdescribes its tensor"),
    "no shape": (lambda x: linear(x).meta.pop("val"), "linear has no shape and type"),
    "zero scale": (lambda x: q(x).update_arg(1, 0.0), "has the scale 0.0"),
    "infinite scale": (lambda x: dq(x).update_arg(1, torch.inf), "has the scale inf"),
    "range beyond the type": (lambda x: q(x).update_arg(4, 255), "exceeds its type"),
    "empty range": (lambda x: q(x).update_arg(3, 127), "exceeds its type"),
    "DQ of floats": (lambda x: dq(x).update_arg(0, graphs.source(q(x))), "converts torch.float32 to torch.float32"),
    "DQ of other codes": (lambda x: dq(x).update_arg(5, torch.int16), "for codes of torch.int16"),
    "Q of codes": (lambda x: graphs.source(q(x)).meta.update(val=graphs.value(q(x))), "converts torch.int8 to"),
    "stale shape of a DQ": (lambda x: dq(x).meta.update(val=torch.zeros(2, 4)), "another shape than its operand"),
}


@pytest.mark.parametrize("name", BREAKS)
def test_a_broken_invariant_is_caught(module, name):
    damage, message = BREAKS[name]
    verifier.verify(module)
    damage(module)
    with pytest.raises((AssertionError, RuntimeError), match=message):
        verifier.verify(module)


def test_the_manager_verifies_only_when_asked(module, monkeypatch):
    def run(scale):
        fix = loading.FunctionFix(lambda graph: q(graph).update_arg(1, scale))
        PassManager([loading.LoadedPass("careless", fix)], Context(frozenset())).run("float", module)

    with pytest.raises(AssertionError, match="has the scale -1"):
        run(-1.0)
    monkeypatch.delenv(VERIFY)
    run(-2.0)
