"""A user's own passes go through the same interface and the same checks."""

from pathlib import Path

import pytest

from qpipe import StageError, UsageError
from tests.support import applied, finding

PASSES = """
import torch
from qpipe.fixes import Fix, Repaired

def halve_by_multiplying(module):
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.div.Tensor):
        node.target, node.args = torch.ops.aten.mul.Tensor, (node.args[0], 0.5)

def double_the_weights(module):
    module.l.weight.data *= 2

def broken(module):
    raise KeyError("gain")

class Census(Fix):
    name = "census"
    point = "edge"
    targets = ("dsp",)

    def apply(self, module, context):
        yield Repaired(module.graph.output_node(), "only looks")
"""


@pytest.fixture
def with_pass(build):
    Path("passes.py").write_text(PASSES)
    return lambda name, target="cortex-m55": build("cases:scalar_gate", target, fixes={"enable": [f"passes.py:{name}"]})


def test_a_plain_function_is_applied_and_listed(with_pass):
    report = with_pass("halve_by_multiplying")
    assert not report.findings
    assert (report.fixes[0].name, report.fixes[0].nodes) == ("halve_by_multiplying", ["div"])


def test_a_pass_that_changes_the_function_is_refused_before_lowering(with_pass):
    report = with_pass("double_the_weights")
    assert "double_the_weights" in finding(report, "export-mismatch").message
    assert report.pte is None


@pytest.mark.slow
def test_a_class_chooses_its_point_and_its_targets(with_pass):
    assert "census" in applied(with_pass("Census", "cortex-m4"))
    assert "census" not in applied(with_pass("Census", "cortex-m55"))


def test_errors_point_at_the_pass(with_pass):
    with pytest.raises(StageError, match="KeyError") as failure:
        with_pass("broken")
    assert failure.value.location.snippet.strip() == 'raise KeyError("gain")'
    with pytest.raises(UsageError, match="is not a fix"):
        with_pass("torch")
