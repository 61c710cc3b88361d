"""Ordinary models whose graphs Vela compiles into wrong streams."""

import torch
import torch.nn.functional as F
from cases import Net, Net2, case
from torch import nn


@case
def skip_connection():
    def body(s, x):
        return s.head(torch.cat([near := s.encode(x).relu(), s.decode(F.avg_pool2d(near, 2))], 1))

    parts = {"encode": nn.Conv2d(2, 6, 3, padding=1), "decode": nn.ConvTranspose2d(6, 5, 2, 2)}
    return Net(body, **parts, head=nn.Conv2d(11, 3, 1)), torch.randn(1, 2, 6, 10)


@case
def minimum_between_others():
    return Net2(lambda s, x, y: torch.cat([x, torch.minimum(s.l(x), y), y], 1), l=nn.Linear(6, 6)), *torch.randn(
        2, 3, 6
    )


@case
def causal_gate():
    return Net(lambda s, x: F.pad(s.c(x).sigmoid(), (3, 0)), c=nn.Conv1d(3, 6, 1)), torch.randn(1, 3, 10)


@case
def channel_extremes():
    def body(s, x):
        y = s.a(x)
        return s.b(torch.cat([y.mean(1, True), y.amax(1, True), y.amin(1, True)], 1))

    return Net(body, a=nn.Conv2d(3, 8, 1), b=nn.Conv2d(3, 4, 1)), torch.randn(1, 3, 5, 7)


@case
def few_channels_joined():
    body = lambda s, x: torch.cat([F.hardtanh(s.c(x), -0.5, 1.0), x], 1)  # noqa: E731
    return Net(body, c=nn.Conv2d(3, 3, 3, padding=1)), torch.randn(1, 3, 12, 12)


@case
def distance_features():
    return Net2(lambda s, x, y: s.l(torch.cat([x, (x - y).abs()], 1)), l=nn.Linear(32, 4)), *torch.randn(2, 4, 16)


@case
def branches():
    body = lambda s, x: torch.cond(x.sum() > 0, s.a, s.b, (x,))  # noqa: E731
    return Net(body, a=nn.Linear(8, 4), b=nn.Linear(8, 4)), torch.randn(1, 8)
