"""The later part of a graph gives what the whole gives."""

import pytest
import torch
from torch import nn

from qpipe.worker.ir import eager, graphs
from tests.passes.support import exported, model, operators


def residual(conv, x):
    early = conv(x)
    return early.relu().sin() + early + x


def overwriting(conv, x):
    early = conv(x)
    return early.sin() + early.relu_()


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1, 4, 6, 6))

    def forward(self, x):
        return self.total.add_(x) * 2


@pytest.mark.parametrize(
    ("function", "part", "first"),
    [
        (residual, nn.Conv2d(4, 4, 1), "sin"),
        (overwriting, nn.Conv2d(4, 4, 1), "conv2d"),
        (residual, Counting(), "add"),
    ],
)
def test_a_graph_is_cut_unless_it_writes_across_the_cut(function, part, first):
    whole = exported(*model(function, part))
    samples = [(torch.randn(1, 4, 6, 6),) for _ in range(3)]
    rest, given = eager.from_here_on(whole, graphs.calls(whole, "sin"), samples)
    assert operators(rest)[0] == first
    torch.testing.assert_close(list(eager.run(rest, given)), list(eager.run(whole, samples)), rtol=0, atol=0)
