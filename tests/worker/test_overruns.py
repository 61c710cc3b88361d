"""State that leaves its calibrated range when calls go on, and state that does not."""

from pathlib import Path

import numpy as np
import pytest
import torch

import qpipe
from qpipe.worker.analysis import overruns
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.ir import eager
from tests.support import finding, fired
from tests.worker.exporting import FRAME, exported, write


def found(*arguments, count=60, sequence=None, offset=1, **keys):
    facts, graph = exported(*arguments, **keys)
    torch.manual_seed(0)
    iterations = (
        [(torch.randn(port.shape) + offset).to(getattr(torch, port.dtype)) for port in facts.inputs]
        for _ in range(count)
    )
    with_event = (
        eager.with_event(x, 0 if at % (sequence or count) else eager.RESTART) for at, x in enumerate(iterations)
    )
    return [(x.state, x.method) for x in overruns.find(graph, facts, Series.write(Path("samples"), with_event))]


def update(value):
    return f"self.kept.copy_({value})\nreturn self.layer(self.kept)"


@pytest.mark.parametrize(
    ("init", "value", "keys"),
    [
        ("", "self.kept - x.abs()", {}),
        ("", "self.kept + x", {"offset": 0}),
        ("", "self.kept + x", {"sequence": 10}),
        ("", "0.995 * self.kept + 0.005 * x", {}),
        ("", "0.9 * self.kept + 0.1 * x", {"sequence": 5, "offset": 5}),
        ("self.kept += 100", "self.kept + 0.01 * x", {}),
    ],
    ids=["sum", "random walk", "sum in sequences", "slow filter", "short sequences", "slow beside its size"],
)
def test_state_that_is_still_growing(init, value, keys):
    assert found(init, update(value), **keys) == [("kept", None)]


RING = "self.register_buffer('ring', torch.zeros(77, 4))\nself.register_buffer('at', torch.zeros(1, dtype=torch.long))"


@pytest.mark.parametrize(
    ("init", "forward"),
    [
        ("", update("0.8 * self.kept + 0.2 * x")),
        ("", update("torch.maximum(self.kept, x)")),
        ("", update("(self.kept + 0.37) % 6.28")),
        ("self.cell = nn.GRUCell(4, 4)", update("self.cell(x, self.kept)")),
        (RING, "self.ring.index_copy_(0, self.at, x)\nself.at.copy_((self.at + 1) % 77)\nreturn self.ring.sum(0)"),
        (RING, "self.ring.index_copy_(0, self.at, x)\nself.at.add_(1)\nreturn self.ring.sum(0)"),
    ],
    ids=["quick filter", "peak", "phase", "gru", "ring", "cache that fills up"],
)
def test_bounded_state(init, forward):
    assert not found(init, forward)


@pytest.mark.parametrize(
    ("value", "grows"),
    [
        ("x + (self.at / 20).sin()", True),
        ("x * self.at", True),
        ("x + self.at % 1000", True),
        ("x * (self.at.float() > 500)", True),
        ("x + (self.at / 2).sin()", False),
        ("x / self.at.float()", False),
        ("x + self.ring[self.at % 77]", False),
    ],
)
def test_real_numbers_from_a_counter(value, grows):
    assert found(RING, f"self.at.add_(1)\nreturn self.layer({value})") == ([("at", None)] if grows else [])


@pytest.mark.parametrize(("decay", "expected"), [(1, [("total", None)]), (0.5, [])])
def test_state_that_is_fed_back(decay, expected):
    more = f"def forward(self, x, total): return self.layer(total), {decay} * total + x"
    model = {"inputs": [*FRAME, {"name": "total", "shape": [1, 4]}]}
    assert found(more=more, model=model, interface={"outputs": {"output_1": {"feeds": "total"}}}) == expected


def test_a_counter_that_is_fed_back_has_the_name_of_its_input():
    more = "def forward(self, x, at): return self.layer(x * at), at + 1"
    model = {"inputs": [*FRAME, {"name": "at", "shape": [1], "dtype": "int64"}]}
    assert found(more=more, model=model, interface={"outputs": {"output_1": {"feeds": "at"}}}) == [("at", None)]


TAKE = "y = self.layer(self.kept) + x\nself.kept.zero_()\nreturn y"


@pytest.mark.parametrize(
    ("push", "inputs", "grows"),
    [
        ("def push(self, x): self.kept.add_(x)", FRAME, True),
        ("def push(self, x): self.kept.copy_(0.9 * self.kept + x)", FRAME, True),
        ("def push(self): self.kept.add_(1)", [], True),
        ("def push(self, x): self.kept.copy_(x)", FRAME, False),
        ("def push(self, x): self.kept.copy_(torch.maximum(self.kept, x))", FRAME, False),
    ],
)
def test_one_method_called_over_and_over(push, inputs, grows):
    assert found("", TAKE, more=push, methods={"push": {"inputs": inputs}}) == ([("kept", "push")] if grows else [])


def test_the_warning_and_what_settles_it():
    np.save("frames.npy", np.random.default_rng(0).random((3, 20, 4), np.float32))

    def built(**options):
        keys = {"target": "xnnpack", "data": {"calibration": "frames.npy"}, "checks": {"state": options}}
        return qpipe.build(write("", update("self.kept + x"), **keys))

    assert "max_calls: 20" in finding(built(), "state").hint
    assert fired(built(max_calls=21)) == fired(built(in_turns=True)) == {"state"}
    assert not built(max_calls=20).findings
