"""Models that take inputs of several sizes, and samples for them."""

import torch
from torch import nn


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(200, 64), nn.Linear(64, 5)
        self.block = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True)

    def forward(self, ids):
        hidden = self.block(self.table(ids))
        return {"tags": self.head(hidden), "whole": hidden.mean(1)}


def texts():
    return (torch.randint(200, (1, 5 + index)) for index in range(16))


class Convolutions(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 8, 3, padding="same"), nn.BatchNorm2d(8), nn.ReLU6(), nn.Conv2d(8, 4, 3, 2, 1))

    def forward(self, pixels):
        return super().forward(pixels)


def pictures():
    return (torch.randn(1, 3, 6 + index, 20 - index) for index in range(12))


class Baked(nn.Module):
    def forward(self, x):
        return x / len(x[0])


class WrongWhenAlone(nn.Module):
    """Tracing takes a size that varies never to be 1."""

    def forward(self, x):
        return x.squeeze(1).sum(-1, keepdim=True).reshape(1, -1) + x.squeeze().dim()


class Barometer(nn.Module):
    """It normalises readings that have a large offset."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.head = nn.Linear(4, 3)

    def forward(self, readings):
        return self.head((readings - 1013) / 2)


def readings():
    return (1013 + 2 * torch.randn(3 + index, 4) for index in range(16))
