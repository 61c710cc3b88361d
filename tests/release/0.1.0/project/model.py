"""Weights and samples are small multiples of 1/8, so every processor calibrates to the same bytes."""

import torch
from torch import nn


def eighths(*shape, start=0):
    numbers = torch.arange(start, start + torch.Size(shape).numel())
    return ((numbers * numbers * 7 + numbers * 3) % 17 - 8).view(shape) / 8


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(2, 4, 3), nn.Linear(16, 4)
        for index, parameter in enumerate(self.parameters()):
            parameter.data = eighths(*parameter.shape, start=index)

    def forward(self, image):
        return self.head(self.conv(image / 2).relu().flatten(1))


def samples(count, start=0):
    return list(eighths(count, 1, 2, 4, 4, start=start))
