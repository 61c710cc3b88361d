"""Models that lose more than most to quantization."""

import torch
from torch import nn


def uneven_layers():
    """Its largest layer matters least."""

    class UnevenLayers(nn.Module):
        def __init__(self):
            super().__init__()
            self.wide, self.narrow, self.head = nn.Linear(96, 96), nn.Linear(96, 16), nn.Linear(96, 16)
            self.head.weight.data *= 0.3

        def forward(self, x):
            return self.narrow(x) + self.head(self.wide(x).relu())

    torch.manual_seed(0)
    return UnevenLayers().eval(), (torch.randn(1, 96),)


def faint_signal():
    """One tensor has an offset that dwarfs its signal, and the next layer leaves that out."""
    torch.manual_seed(0)
    layers = [nn.Linear(16, 16, bias=at == 1) for at in range(4)]
    layers[1].bias.data[0] = 60
    layers[2].weight.data[:, 0] = 0
    return nn.Sequential(*layers).eval(), (torch.randn(1, 8, 16),)


def sparse_classifier():
    """With the ReLU, the pool and the linear layer that refinements are for."""

    class SparseClassifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = nn.Conv2d(32, 32, 1), nn.Linear(32, 64, bias=False)
            nn.init.constant_(self.conv.bias, -1.3)
            self.head.weight.data[0, 0], self.conv.bias.data[0] = 8, -9

        def forward(self, x):
            return self.head(nn.functional.max_pool2d(self.conv(x), 2).relu().mean((2, 3)))

    torch.manual_seed(0)
    return SparseClassifier().eval(), (torch.randn(1, 32, 16, 16),)


def upsampler():
    torch.manual_seed(0)
    return nn.ConvTranspose2d(6, 8, 2, 2).eval(), (torch.randn(1, 6, 6, 6),)


def loud_token():
    class LoudToken(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.LayerNorm(96)
            self.register_buffer("offset", torch.zeros(1, 8, 96))
            self.offset[0, 0, 3] = 250

        def forward(self, x):
            return self.norm(x + self.offset)

    return LoudToken().eval(), (torch.randn(1, 8, 96, generator=torch.manual_seed(0)),)
