"""Small networks of other shapes than MLPerf Tiny's. They are untrained, since only their instructions are counted."""

import torch
from torch import nn


def noise(shape, count, seed):
    return iter(torch.randn(count, *shape, generator=torch.manual_seed(seed)))


class Gru(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(40, 96, batch_first=True), nn.Linear(96, 12)

    def forward(self, x):
        return self.head(self.gru(x)[0][:, -1])


def gru(shape):
    torch.manual_seed(0)
    return Gru().eval(), (torch.randn(shape),)


class Residual1d(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.first, self.second = nn.Conv1d(inputs, outputs, 5, stride, 2), nn.Conv1d(outputs, outputs, 3, padding=1)
        self.skip = nn.Conv1d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.second(self.first(x).relu()) + self.skip(x)).relu()


def resnet_1d(shape):
    torch.manual_seed(0)
    blocks = (Residual1d(*sizes) for sizes in ((24, 24, 1), (24, 48, 2), (48, 48, 1), (48, 64, 2)))
    head = nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, 6)
    return nn.Sequential(nn.Conv1d(shape[1], 24, 7, 2, 3), nn.ReLU(), *blocks, *head).eval(), (torch.randn(shape),)


def odd_channels(shape):
    torch.manual_seed(0)
    layers = (
        *(nn.Conv2d(shape[1], 13, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(13, 27, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(27, 27, 3, 2, 1, groups=27), nn.ReLU(), nn.Conv2d(27, 45, 1), nn.ReLU()),
        *(nn.Conv2d(45, 45, 3, padding=1, groups=45), nn.ReLU(), nn.Conv2d(45, 51, 1), nn.ReLU()),
        *(nn.AvgPool2d(3), nn.Flatten(), nn.Linear(51 * 9, 37), nn.ReLU(), nn.Linear(37, 7)),
    )
    return nn.Sequential(*layers).eval(), (torch.randn(shape),)
