"""`model.until` ends a program at modules, and a model that cannot be exported is told where."""

import pytest
import torch

from qpipe.errors import StageError, UsageError
from tests.worker.exporting import exported, fresh

INIT = "self.heads = nn.ModuleDict({'a': nn.Linear(4, 2), 'b': nn.Linear(4, 3)})\nself.unused = nn.ReLU()"
FORWARD = """
y = self.layer(x).relu_()
a, b = self.heads.a(y), self.heads.b(self.layer(y))
if a.sum() > 0:
    return a
return b
"""


def ended(*until):
    return exported(INIT, FORWARD, model={"until": list(until)})


def test_the_outputs_are_those_of_the_modules_in_the_order_given():
    facts, graph = ended("heads.b", "layer", "heads.a")
    assert [x.name for x in facts.outputs] == ["heads_b", "layer_0", "layer_1", "heads_a"] and min(facts.sqnr_db) == 200
    module, x = fresh(), torch.randn(1, 4)
    first = module.layer(x)
    second = module.layer(first.relu())
    torch.testing.assert_close(graph(x), (module.heads.b(second), first, second, module.heads.a(first.relu())))


@pytest.mark.parametrize(
    ("name", "message", "hint"),
    [
        ("head.a", "has no module", "heads.a"),
        ("heads", "never calls", "heads.a, heads.b"),
        ("unused", "never calls", "forward"),
    ],
)
def test_a_wrong_name_gets_a_hint(name, message, hint):
    with pytest.raises(UsageError, match=message) as raised:
        ended("layer", name)
    assert hint in raised.value.hint and raised.value.key == ("model", "until", 1)


def test_an_exported_program_ends_at_a_module_or_a_tensor():
    module = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh()), torch.nn.Linear(3, 2))
    torch.export.save(torch.export.export(module, (x := torch.randn(1, 4),)), "net.pt2")
    facts, graph = exported(model={"source": "net.pt2", "until": ["0", "linear"]})
    assert [x.name for x in facts.outputs] == ["output_0", "linear"]
    torch.testing.assert_close(graph(x), (module[0](x), module[0][0](x)))


def test_a_model_that_cannot_be_exported_is_told_the_line():
    with pytest.raises(StageError) as raised:
        ended()
    assert "if a.sum() > 0" in raised.value.location.snippet and "model.until" in raised.value.hint


def test_so_is_one_from_a_library():
    with pytest.raises(StageError) as raised:
        exported(model={"source": "torchvision.transforms:RandomInvert", "inputs": [{"shape": [1, 4, 4]}]})
    assert raised.value.location.file.startswith("torchvision/transforms/") and "if " in raised.value.location.snippet


@pytest.mark.slow
def test_ssdlite_ends_at_its_head():
    model = {"source": "torchvision:ssdlite320_mobilenet_v3_large", "inputs": [{"shape": [1, 3, 320, 320]}]}
    facts, _ = exported(model=model | {"args": {"weights": None, "weights_backbone": None}, "until": ["head"]})
    assert {x.name: x.shape for x in facts.outputs} == {
        "head_bbox_regression": [1, 3234, 4],
        "head_cls_logits": [1, 3234, 91],
    }
    assert min(facts.sqnr_db) == 200
