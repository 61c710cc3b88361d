"""The manager sees what a pass does, whatever the pass says."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

import pytest
import torch
from torch import nn

from qpipe import UsageError
from qpipe.fixes import Context, Declined, Fix, Repaired
from qpipe.jobs import Selection
from qpipe.spec.fields import Reference
from qpipe.worker.ir import graphs
from qpipe.worker.ir.rewrite import Builder
from qpipe.worker.passes import loading
from qpipe.worker.passes.manager import PassManager
from tests.passes.support import exported, model

CONTEXT = Context(frozenset({"board"}), frozenset(), lambda: iter(()), lambda _: False)


@pytest.fixture
def module():
    return exported(*model(lambda linear, x: linear(x).clamp(0, 1), nn.Linear(6, 2)))


@pytest.fixture
def foreign():
    """Runs functions and classes as a user's own."""

    def run(module, function, dumps=None):
        manager = PassManager(
            [loading.LoadedPass("mine", loading.FunctionFix(function), Reference.parse("a:b"))], CONTEXT, dumps
        )
        manager.run("float", module)
        return manager

    return run


def clamp(module):
    return graphs.calls(module, "clamp")[0]


def retyped(module):
    clamp(module).update_arg(1, 0.0)


def annotated(module):
    clamp(module).meta["quantization_annotation"] = "by hand"


def bypassed(module):
    clamp(module).replace_all_uses_with(graphs.source(clamp(module)))


def rescaled(module):
    next(module.parameters()).data *= 2


def abandoned(module):
    Builder(clamp(module))(torch.ops.aten.neg.default, graphs.source(clamp(module)))


@pytest.mark.parametrize(
    ("change", "nodes"),
    [
        (retyped, {"clamp"}),
        (annotated, {"clamp"}),
        (bypassed, {"clamp", "linear"}),
        (rescaled, {"linear"}),
        (abandoned, set()),
    ],
)
def test_a_change_is_reported_without_a_word_from_the_pass(module, foreign, change, nodes):
    assert {repair.node for repair in foreign(module, change).repairs} == nodes


def test_a_built_in_pass_cannot_write_to_a_weight_unseen(module):
    def halve(module):
        with torch.no_grad():
            next(module.parameters()).mul_(0.5)

    manager = PassManager([loading.LoadedPass("halve", loading.FunctionFix(halve))], CONTEXT)
    assert manager.run("float", module)
    assert not manager.run("edge", module)


def test_what_a_pass_says_is_kept_with_its_origin(module, foreign):
    def talkative(module):
        yield Repaired(clamp(module), "for nothing")
        yield from [Declined(graphs.source(clamp(module)), "it is too small")] * 2

    manager = foreign(module, talkative)
    assert [(x.node, x.note) for x in manager.repairs] == [("clamp", "for nothing")]
    assert list(map(str, manager.declines)) == ['mine declined linear at linear, in module "parts.0": it is too small']


def test_the_graph_is_dumped_before_and_after(module, foreign):
    foreign(module, bypassed, Path("dumps"))
    dumps = {file.name: "aten.clamp" in file.read_text() for file in Path("dumps").iterdir()}
    assert dumps == {"0000-float": True, "0001-float-mine": False}


def test_a_pass_has_to_work_in_place(module, foreign):
    with pytest.raises(UsageError, match="returns a new module"):
        foreign(module, lambda _: exported(*model(torch.neg)))


@dataclass(frozen=True)
class Tuned(Fix):
    name = "tuned"
    family: ClassVar[str] = "not an option"

    steps: int = 1
    mode: "Literal['up', 'down']" = "up"

    def apply(self, module, context):
        return ()


@pytest.fixture
def load(monkeypatch):
    monkeypatch.setattr(loading.usercode, "load", lambda *_: Tuned)
    return lambda **options: loading.load(Selection(references=["a:b"], options=options))[0].fix


def test_options_are_fields(load):
    assert (load(), load(tuned={"steps": "3", "mode": "down"})) == (Tuned(), Tuned(3, "down"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tuned": {"step": 2}}, 'tuned has no option "step"'),
        ({"tuned": {"family": "x"}}, 'tuned has no option "family"'),
        ({"tuned": {"name": "x"}}, 'tuned has no option "name"'),
        ({"tuned": {"steps": 1.5}}, "the option steps of tuned should be a valid integer"),
        ({"tuned": {"mode": "left"}}, "the option mode of tuned should be 'up' or 'down'"),
        ({"tunde": {}}, 'unknown fix "tunde"'),
    ],
)
def test_a_wrong_option_names_its_key(load, options, message):
    with pytest.raises(UsageError, match=message) as failure:
        load(**options)
    assert failure.value.key[:3] == ("fixes", "options", *options)
