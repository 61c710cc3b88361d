"""Everyday idioms that take a fix of their own, each between two layers."""

import torch
import torch.nn.functional as F
from cases import Net, case
from torch import nn


class Pair(Net):
    def forward(self, x, y):
        return self.body(self, x, y)


def between(middle, channels=8, size=6, **parts):
    layers = {"first": nn.Conv2d(4, 8, 3, padding=1), "last": nn.Conv2d(channels, 4, 1)}
    return Net(lambda s, x: s.last(middle(s, s.first(x))), **layers, **parts), torch.randn(1, 4, size, size)


def steps(middle, second):
    parts = {"first": nn.Linear(4, 8), "last": nn.Linear(8, 4)}
    return Pair(lambda s, x, y: s.last(middle(s.first(x), y)), **parts), torch.randn(1, 6, 4), second


@case
def correlation():
    """A Siamese tracker correlates the features of its search area with those of its template."""

    def step(s, area, template):
        return F.conv2d(s.features(area), s.features(template).reshape(4, 1, 3, 3), groups=4)

    return Pair(step, features=nn.Conv2d(3, 4, 3)), torch.randn(1, 3, 10, 10), torch.randn(1, 3, 5, 5)


@case
def modulated():
    """A style scales the weights of two convolutions, and gives one its bias."""

    def step(s, x, style):
        gains = style.view(1, 4, 1, 1)
        y = F.conv2d(x, s.first.weight * gains, style.tanh(), padding="same").relu()
        return F.conv_transpose2d(y, s.last.weight * gains, stride=2)

    parts = {"first": nn.Conv2d(4, 4, 3), "last": nn.ConvTranspose2d(4, 4, 3)}
    return Pair(step, **parts), torch.randn(1, 4, 6, 6), torch.randn(4)


@case
def blend():
    return between(
        lambda s, x: torch.add(torch.lerp(x[:, :4], x[:, 4:], 0.3), x[:, 2:6].sigmoid().clone(), alpha=0.5), 4
    )


@case
def accumulated_rows():
    def body(s, x):
        return s.a(x).relu().index_put((s.rows,), s.b(x).relu(), accumulate=True)

    return Net(body, a=nn.Linear(4, 8), b=nn.Linear(4, 8), rows=torch.tensor([1, 2, 2, 0])), torch.randn(4, 4)


@case
def median_filter():
    return Net(lambda s, x: s.c(x.unfold(-1, 3, 1).median(-1).values), c=nn.Conv1d(2, 4, 3)), torch.randn(1, 2, 12)


@case
def windows():
    return between(lambda s, x: F.unfold(x, 2).view(1, 32, 5, 5), 32)


@case
def fixed_warp():
    grid = F.affine_grid(torch.tensor([[[0.9, 0.1, 0], [-0.1, 0.9, 0]]]), (1, 8, 6, 6), align_corners=False)
    return between(lambda s, x: F.grid_sample(x, s.grid, align_corners=False), grid=grid)


@case
def masked_maximum():
    return between(lambda s, x: x.masked_fill(s.padding, -1e9).amax(-1, True), padding=torch.arange(6) >= 4)


@case
def dilated_pool():
    return between(lambda s, x: F.max_pool2d(x, 2, 2, dilation=2), size=9)


@case
def pool_with_indices():
    return Net(lambda s, x: F.adaptive_max_pool1d(x, 3, return_indices=True)), torch.randn(1, 2, 8)


@case
def valid_steps():
    return steps(lambda x, valid: x * valid, torch.tensor([1, 1, 1, 1, 0, 0]).view(1, 6, 1))


@case
def only_reshaped():
    return Net(lambda s, x: x.view(3, 5)), torch.randn(15)


@case
def shifted_into_zeros():
    def shifted(s, x):
        y = torch.zeros_like(x)
        y[:, :4, :-1] = x[:, :4, 1:]
        y[:, 4:] = x[:, 4:]
        return y

    return between(shifted)


@case
def shuffle_unit():
    up = nn.Sequential(nn.ConvTranspose2d(4, 4, 1, groups=2), nn.BatchNorm2d(4))
    nn.init.uniform_(up[1].weight, 0.5, 2)

    def body(s, x):
        kept, changed = x.chunk(2, 1)
        return s.last(torch.cat([kept, s.up(changed)], 1))

    return Net(body, up=up, last=nn.Conv2d(8, 4, 1)), torch.randn(1, 8, 5, 5)


@case
def long_medians():
    return Net(lambda s, x: (x.median(0)[0], x.median(1)[0])), torch.rand(11, 70)
