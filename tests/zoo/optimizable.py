"""Models from which an optimization has something to take."""

import torch
from torch import nn


def _built(module, *shape):
    return module.eval(), (torch.randn(shape),)


def narrow_picture():
    torch.manual_seed(0)
    middle = nn.Conv2d(32, 32, 3, padding=1, groups=32), nn.ReLU(), nn.Conv2d(32, 32, 1), nn.ReLU()
    end = nn.Conv2d(32, 4, 3, (2, 1))
    return _built(nn.Sequential(nn.Conv2d(1, 32, 4, 2, 1), nn.ReLU(), *middle, end), 1, 1, 82, 6)


def wide_middle():
    torch.manual_seed(0)
    middle = nn.Conv2d(24, 24, 3, padding=1, groups=24), nn.ReLU()
    return _built(
        nn.Sequential(nn.Conv2d(2, 24, 3, padding=1), nn.ReLU(), *middle, nn.Conv2d(24, 4, 3, 2, 1)), 1, 2, 32, 32
    )


class AroundTheCpu(nn.Module):
    """The first partition's result is needed after the second has run."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(4, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)

    def forward(self, x):
        features = self.first(x)
        return self.second(features.sigmoid()), features


def around_the_cpu():
    torch.manual_seed(0)
    return _built(AroundTheCpu(), 1, 4, 8, 8)


def pruned():
    """A third of the first layer's channels never fire, a third are constant, and half of the second's are not read."""
    torch.manual_seed(0)
    first, second, head = nn.Conv2d(4, 48, 3), nn.Conv2d(48, 32, 1), nn.Linear(32 * 4, 16)
    with torch.no_grad():
        first.weight[:32] *= 1e-9
        first.bias[:16], first.bias[16:32] = -0.3, torch.linspace(0.2, 0.6, 16)
        head.weight[:, : 16 * 4] = 0
    middle = nn.ReLU(), nn.Conv2d(48, 48, 3, groups=48), nn.ReLU()
    return _built(nn.Sequential(first, *middle, second, nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), head), 1, 4, 8, 8)


class Causal(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = (nn.Conv1d(8, 8, 3) for _ in range(3))

    def forward(self, x):
        features = self.first(x).relu()
        return self.last(self.second(nn.functional.pad(features, (2, 0))) + features)


def causal():
    torch.manual_seed(0)
    return _built(Causal(), 1, 8, 32)


def padded_picture():
    torch.manual_seed(0)
    return _built(nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(3, 4, 3, 2)), 1, 3, 16, 16)


def flattened_picture():
    torch.manual_seed(0)
    return _built(nn.Sequential(nn.Conv2d(2, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 36, 16)), 1, 2, 8, 8)


def uneven_sizes():
    torch.manual_seed(0)
    layers = nn.Conv1d(40, 128, 1), nn.Conv1d(128, 128, 5, groups=128), nn.Conv1d(128, 128, 1)
    return _built(nn.Sequential(*layers, nn.Conv1d(128, 128, 10, groups=128)), 1, 40, 28)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.pool = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1), nn.AvgPool2d(2)

    def forward(self, x):
        return self.pool((self.first(x) + self.second(x)).relu())


def residual():
    torch.manual_seed(0)
    return _built(Residual(), 1, 4, 8, 8)


def tall_residual():
    """Most of its RAM is tensors that can be computed row by row."""
    torch.manual_seed(0)
    ends = nn.Conv2d(4, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1), nn.AdaptiveAvgPool2d(1)
    return _built(nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), Residual(), *ends), 1, 1, 64, 24)
