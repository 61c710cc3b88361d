"""Models whose failures have to be explained. Most lose their accuracy in one known layer among healthy ones."""

import torch
from cases import case
from torch import nn


class Deep(nn.Module):
    def __init__(self, culprit):
        super().__init__()
        self.before = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.Tanh(), nn.Conv2d(16, 16, 1, bias=False))
        self.culprit = culprit
        self.after = nn.Sequential(nn.Conv2d(16, 8, 1, bias=False), nn.ReLU(), nn.Conv2d(8, 4, 1, bias=False))

    def forward(self, x):
        return self.after(self.culprit(self.before(x)))


class Scaled(nn.Module):
    """It multiplies by gains that differ much, and then divides by them."""

    def __init__(self, gains):
        super().__init__()
        self.register_buffer("gains", gains)
        self.up, self.down = nn.Conv2d(16, 16, 1, bias=False), nn.Conv2d(16, 16, 1, groups=16, bias=False)
        with torch.no_grad():
            self.up.weight *= gains.view(-1, 1, 1, 1)
            self.down.weight.copy_(1 / gains.view(-1, 1, 1, 1))

    def forward(self, x):
        return self.down(self.up(x))


class Spiky(nn.Module):
    """One pixel is far larger than the others, and is then dropped."""

    def __init__(self):
        super().__init__()
        spike = torch.zeros(12, 12)
        spike[0, 0] = 255
        self.register_buffer("spike", spike)

    def forward(self, x):
        return (x + self.spike)[..., 1:]


class LogPower(nn.Module):
    def forward(self, x):
        power = x * x
        return torch.log(power + 1e-9)


def _around(culprit):
    return Deep(culprit), torch.randn(1, 3, 12, 12)


@case
def channels():
    return _around(Scaled(torch.tensor([500.0] + [1.0] * 15)))


@case
def outliers():
    return _around(Spiky())


@case
def zeros():
    return _around(LogPower())


@case
def plain():
    return _around(nn.Conv2d(16, 16, 1, bias=False))


@case
def classifier():
    return nn.Linear(16, 10, bias=False), torch.randn(1, 16)


class Bottleneck(nn.Module):
    """Its RAM peaks at `depthwise`, which has the results of `expand` and of `stem` beside its own."""

    def __init__(self):
        super().__init__()
        self.stem, self.expand = nn.Conv2d(3, 16, 1), nn.Conv2d(16, 96, 1)
        self.depthwise, self.project = nn.Conv2d(96, 96, 3, padding=1, groups=96), nn.Conv2d(96, 16, 1)

    def forward(self, x):
        x = self.stem(x)
        return x + self.project(self.depthwise(self.expand(x)))


@case
def bottleneck():
    return Bottleneck(), torch.randn(1, 3, 8, 8)


class Refused(nn.Module):
    """Without fixes, each output is left to the CPU for another reason."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 4, 1)

    def forward(self, x):
        y = self.first(x)
        pooled = nn.functional.max_pool2d(y, 2, 2, dilation=2)
        return y.prod(1), torch.add(y, y.relu(), alpha=0.5), (y * 5).int() * 2, pooled


@case
def refused():
    return Refused(), torch.randn(1, 3, 8, 8)
