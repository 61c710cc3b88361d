"""Models that use what older releases of ExecuTorch lack."""

import torch
from torch import nn
from torch.nn import functional


class Everything(nn.Module):
    """It has each Cortex-M kernel that an older release calls otherwise, or does without."""

    def __init__(self):
        super().__init__()
        self.uneven, self.depthwise = nn.Conv2d(3, 8, 3, 2), nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.up, self.head = nn.ConvTranspose2d(8, 6, 2, 2), nn.Linear(6, 5)

    def forward(self, x):
        x = self.uneven(functional.pad(x, (0, 1, 0, 1)))  # of 8 by 8 by 8, so no size tells the axes apart
        x = functional.hardtanh(x + torch.tanh(self.depthwise(x)), 0.1, 0.9)
        x = self.up(functional.avg_pool2d(x, 2))
        rows = functional.max_pool2d(x, 2).flatten(2)
        return self.head(functional.adaptive_avg_pool2d(x, 1).flatten(1)), torch.bmm(rows, rows.transpose(1, 2))


def everything():
    torch.manual_seed(0)
    return Everything().eval(), (torch.randn(1, 3, 16, 16),)


def padded_plane():
    """A tensor of one channel counts as channels-last."""
    return nn.ZeroPad2d((1, 2, 3, 0)), (torch.randn(1, 1, 5, 4),)


class Ratio(nn.Module):
    def forward(self, x):
        return x / (x.flip(1).sigmoid() + 1)


def divides():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), Ratio()).eval(), (torch.randn(1, 4),)


class RunningMinimum(nn.Module):
    def forward(self, x):
        return x.cummin(1).values


def running_minimum():
    return nn.Sequential(RunningMinimum()), (torch.randn(1, 6),)


class Bounded(nn.Module):
    """ExecuTorch's own passes fold the uneven padding of "same" into the second convolution."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(2, 4, 3, 2), nn.Conv2d(4, 4, 2, padding="same")

    def forward(self, x):
        x = self.first(functional.pad(x, (0, 1, 0, 1)))
        return functional.hardtanh(x + self.second(x), 0.25, 2.0)


def bounded():
    torch.manual_seed(0)
    return Bounded().eval(), (torch.randn(1, 2, 8, 8),)
