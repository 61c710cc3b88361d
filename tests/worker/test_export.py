"""Checks what the exported graph takes from a module: its hooks, its names and its weights."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import qpipe
from qpipe.worker.ir import origins
from tests.support import decibels, finding, run, slow
from tests.worker.exporting import FRAME, exported, fresh, write

HOOKS = {
    "after": ("self.register_forward_hook(lambda _, x, y: y.tanh())", ""),
    "before": ("self.register_forward_pre_hook(lambda _, x: x[0] - 1)", ""),
    "after, with kwargs": ("self.register_forward_hook(lambda _, x, kwargs, y: -y, with_kwargs=True)", ""),
    "before, with kwargs": ("self.register_forward_pre_hook(lambda _, x, k: ((x[0] * 3,), k), with_kwargs=True)", ""),
    "own __call__": ("", "def __call__(self, x): return super().__call__(x) + 1"),
}
METHODS = """
def plain(self, x): return self.layer(x) * 2
def called(self, x): return self(x) * 2
def direct(self, x): return self.forward(x) * 2
"""


@pytest.mark.parametrize("hook", HOOKS)
def test_hooks_act_only_where_the_module_is_called(hook):
    init, more = HOOKS[hook]
    methods = {name: {"inputs": FRAME} for name in ("called", "direct", "plain")}
    _, graph = exported(init, more=METHODS + more, methods=methods)
    module, x = fresh(), torch.randn(1, 4)
    torch.testing.assert_close(graph(x, x, x, x), (module(x), *(getattr(module, name)(x) for name in methods)))


NAMES = ["cat, tabby", 'say "yes"', "a;b", "it's", "back\\slash", "µ", "猫", "x]", "two\nlines"]
NAMES += ["50%25", "class", "code", "graph", "meta"]
NAMED = f"""
self.names = {NAMES!r}
for name in self.names:
    self.add_module(name, nn.Linear(4, 4))
    self.register_buffer(name + " state", torch.ones(1, 4))
setattr(self, "stage.1", nn.Linear(4, 4))
"""
THROUGH_ALL = """
results = {"stage.1": getattr(self, "stage.1")(x)}
for name in self.names:
    results[name] = getattr(self, name)(x) + getattr(self, name + " state")
    getattr(self, name + " state").copy_(x)
return results
"""


@pytest.mark.parametrize("methods", [{}, {"plain": {"inputs": FRAME}}])
def test_layers_and_buffers_may_have_any_name(methods):
    facts, graph = exported(NAMED, THROUGH_ALL, more=METHODS, methods=methods)
    assert min(facts.sqnr_db) > 100
    assert set(facts.state) == {f"{name} state" for name in NAMES}
    assert {x.module for x in origins.distinct(graph.graph.nodes)} >= {*NAMES, "stage/1"}


@pytest.mark.parametrize(
    "target",
    [
        "cortex-m4",
        slow("ethos-u55-128"),
        slow("xnnpack"),
    ],
)
def test_such_names_build(target):
    np.save("frames.npy", frames := np.random.default_rng(0).standard_normal((40, 1, 4), np.float32))
    few = NAMED.replace(repr(NAMES), repr([*NAMES[:2], "µ", "class"]))
    report = qpipe.build(write(few, THROUGH_ALL, target=target, data={"calibration": "frames.npy"}, outputs=["c-api"]))
    assert not report.findings
    exported(few, THROUGH_ALL)
    module = fresh()
    expected = np.array([torch.cat(list(module(torch.from_numpy(x)).values())).detach() for x in frames])
    assert decibels(expected, np.concatenate(run(report, [frames]), 1)) > 24


def test_a_write_that_the_graph_loses_shows_before_it_reaches_an_output():
    forward = """
    y = x + self.line[0]
    if not torch.compiler.is_exporting():
        self.line.copy_(torch.cat([self.line[1:], x]))
    return y
    """
    report = qpipe.build(write("self.register_buffer('line', torch.zeros(50, 4))", forward))
    assert 'does not update the buffer "line"' in finding(report, "export-mismatch").message


def test_it_is_the_saved_graph_that_is_compared_with_the_module(monkeypatch):
    save = torch.export.save

    def save_another_bias(program, file):
        with mock.patch.dict(program.state_dict, {"layer.bias": torch.nn.Parameter(torch.full((4,), 9.0))}):
            save(program, file)

    assert exported()[0].sqnr_db[0] > 100
    monkeypatch.setattr(torch.export, "save", save_another_bias)
    assert exported()[0].sqnr_db[0] < 10


def test_a_buffer_with_two_names_is_still_one_in_the_saved_graph():
    facts, _ = exported("self.register_buffer('alias', self.kept)", "self.kept.add_(x)\nreturn x + self.alias")
    assert facts.sqnr_db[0] > 100
    assert not facts.buffers_db


@pytest.mark.parametrize("skipped", ["x.clamp(-20, 20)", "x * (x.abs().max() > 0.02)"])
def test_code_that_export_skips_shows_on_large_and_small_inputs(skipped):
    facts, _ = exported(forward=f"return x * 2 if torch.compiler.is_exporting() else {skipped} * 2")
    assert facts.sqnr_db[0] < 10


@pytest.mark.parametrize(
    ("forward", "text"),
    [
        ("return [x] * 1001", "outputs of forward are 1,001 tensors"),
        ("return x.expand(10**9, 4)", "outputs of forward have 4,000,000,000 elements"),
    ],
)
def test_outputs_beyond_the_limits(forward, text):
    with pytest.raises(qpipe.UsageError, match=text):
        exported(forward=forward)


def test_examples_beyond_the_limits():
    top = "def made(): return Net(), torch.zeros(1, 4).expand(10**9, 4)"
    with pytest.raises(qpipe.UsageError, match="inputs of forward have 4,000,000,000 elements"):
        exported(top=top, model={"source": "net.py:made", "inputs": []})


def trained():
    return {"layer.weight": torch.eye(4), "layer.bias": torch.ones(4), "kept": torch.zeros(1, 4)}


LOAD = "self.load_state_dict(torch.load('runs/best.pt'), strict=False)"
LAYER = ["layer.weight", "layer.bias"]


@pytest.mark.parametrize(
    ("init", "forward", "names"),
    [
        ("", "return self.layer(x)", LAYER),
        (
            "nn.init.trunc_normal_(self.layer.weight)\nnn.init.zeros_(self.layer.bias)",
            "return self.layer(x)",
            LAYER[:1],
        ),
        ("self.gain = nn.Parameter(torch.randn(4) * 0.02)", "return x * self.gain", ["gain"]),
        ("self.lazy = nn.LazyLinear(2, bias=False)", "return self.lazy(x)", ["lazy.weight"]),
        (f"self.head = nn.Linear(4, 2, bias=False)\n{LOAD}", "return self.head(self.layer(x))", ["head.weight"]),
        (f"self.unused = nn.Linear(4, 2)\n{LOAD}", "return self.layer(x)", None),
        ("self.layer.weight.data, self.layer.bias.data = torch.eye(4), torch.ones(4)", "return self.layer(x)", None),
        (
            "self.layer(torch.ones(4)).sum().backward()\ntorch.optim.SGD(self.parameters()).step()",
            "return self.layer(x)",
            None,
        ),
        ("torch.manual_seed(0)\nself.meant = nn.Linear(4, 2)", "return self.meant(x)", None),
    ],
)
def test_weights_that_nobody_chose(init, forward, names):
    Path("runs").mkdir()
    torch.save(trained(), "runs/best.pt")
    drawn = exported(init, forward, seed="")[0].drawn
    assert (drawn and drawn.names) == names


def test_a_seeded_model_has_forgotten_its_weights_only_if_they_lie_beside_it():
    save_file({"other.weight": torch.eye(4)}, "other.safetensors")
    Path("broken.pt").write_text("not a checkpoint")
    assert not exported()[0].drawn
    Path("runs").mkdir()
    torch.save({"state_dict": trained()}, "runs/last.ckpt")
    assert not exported(model={"weights": "runs/last.ckpt"})[0].drawn
    assert "never loaded from runs/last.ckpt" in finding(qpipe.build(write()), "float-model").message


def test_a_lazy_layer_takes_its_weights_from_a_checkpoint():
    save_file(trained(), "weights.safetensors")
    _, graph = exported("self.layer = nn.LazyLinear(4)", model={"weights": "weights.safetensors"})
    assert graph(torch.ones(1, 4)).tolist() == [[2] * 4]


def test_code_that_export_skips_shows_on_other_masks():
    more = "def forward(self, x, mask): return x * mask if torch.compiler.is_exporting() or not mask.any() else x * 2"
    inputs = [{"shape": [32]}, {"shape": [32], "dtype": "bool"}]
    assert exported(more=more, model={"inputs": inputs})[0].sqnr_db[0] < 10
