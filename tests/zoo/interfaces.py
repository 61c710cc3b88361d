"""Models that ask something unusual of the C interface."""

import torch
from cases import Net, case
from torch import nn
from torch.nn import functional


class Shuffle(nn.Module):
    """It gives the oldest of two values that it delays, and swaps two others. Most outputs are inputs, or views."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x, newer, older, left, right):
        return older, self.layer(x) + left, newer.view(2, 2), x, right, left


@case
def shuffle():
    return Shuffle(), torch.randn(1, 4), torch.randn(1, 4), torch.randn(2, 2), torch.randn(1, 4), torch.randn(1, 4)


class Relay(nn.Module):
    """Each method feeds the other."""

    def forward(self, x, level):
        return x * level, level

    def decay(self, level):
        return level * 0.5


@case
def relay():
    return Relay(), torch.randn(1, 4), torch.randn(1, 4)


class Namesakes(nn.Module):
    def forward(self, x):
        return x + 1

    def gain(self, x):
        return x * 2

    def GAIN(self, x):
        return x * 3

    def gain_set(self, x):
        return x * 4

    def gain_set_method(self, x):
        return x * 5


@case
def namesakes():
    return Namesakes(), torch.randn(1, 4)


def resized(x, size=None, **options):
    return functional.interpolate(x, size, mode="bicubic", antialias=True, **options)


@case
def resize_between_layers():
    layers = {"first": nn.Conv2d(2, 4, 3, padding=1), "second": nn.Conv2d(4, 2, 3)}
    return Net(lambda s, x: s.second(resized(s.first(x), (7, 9))), **layers), torch.randn(1, 2, 16, 20)


@case
def long_ranking():
    return Net(lambda _, x: x.topk(2).values), torch.randn(1, 400)


@case
def confident():
    """A classifier whose softmax is nearly always saturated."""
    layers = nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=8), nn.AvgPool2d(3), nn.Flatten()
    head = nn.Linear(72, 3)
    head.weight.data *= 150
    return nn.Sequential(*layers, head, nn.Softmax(-1)), torch.randn(1, 3, 24, 24)


@case
def float_tail():
    """Its last kernel has no integer form."""
    return Net(
        lambda s, x: s.second(s.first(x).relu()).cumsum(-1).erf(), first=nn.Linear(8, 16), second=nn.Linear(16, 4)
    ), torch.randn(1, 8)


@case
def pressure():
    head = nn.Linear(16, 2)
    head.bias.data += 1000
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), head), torch.randn(1, 8)
