"""Small random graphs of common operators."""

import random

import torch
import torch.nn.functional as F
from torch import nn

SIZE = 8


class Lambda(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, *tensors):
        return self.function(*self.parts, *tensors)


def _overwrite(x):
    y = x + 1
    y[:, :1] = y[:, :1].sigmoid()
    return y


def _norm(channels):
    norm = nn.BatchNorm2d(channels)
    norm.running_mean.normal_(0, 0.3)
    norm.running_var.uniform_(0.5, 2)
    return norm


def _unary(rng, x):
    _, channels, height, width = x.shape
    out, kernel, stride = rng.choice([1, 3, 4, 8]), rng.choice([1, 2, 3]), rng.choice([1, 1, 2, 4])
    weighted = [
        lambda: nn.Conv2d(channels, out, kernel, stride, rng.choice([0, 1])),
        lambda: nn.Conv2d(channels, out, kernel, padding="same", dilation=rng.choice([1, 2])),
        lambda: nn.Conv2d(channels, channels, kernel, stride, 1, groups=channels),
        lambda: nn.Sequential(nn.Conv2d(channels, out, 1, bias=False), _norm(out), nn.ReLU()),
        lambda: nn.ConvTranspose2d(channels, out, 2, 2),
        lambda: Lambda(
            lambda c, x: c(x.flatten(2))[:, :, None], nn.Conv1d(channels, out, 3, stride, rng.choice([0, 2]))
        ),
        lambda: nn.Linear(width, out),
    ]
    activations = [
        nn.ReLU,
        nn.ReLU,
        nn.ReLU6,
        nn.Sigmoid,
        nn.Tanh,
        nn.Hardswish,
        nn.Hardsigmoid,
        nn.LeakyReLU,
        nn.SiLU,
        nn.GELU,
    ]
    functions = [
        F.relu6,
        lambda x: x.clamp(-0.3, 0.8),
        lambda x: 1 - x,
        lambda x: x * 0.5 + 0.25,
        lambda x: x.softmax(-1),
        lambda x: x.softmax(1),
        lambda x: x.mT,
        lambda x: x.permute(0, 2, 3, 1),
        lambda x: x.reshape(1, height, width, channels),
        lambda x: x.narrow(3, 1, width - 1),
        lambda x: x[:, :, ::2],
        lambda x: x.flip(2),
        lambda x: x.roll(1, 3),
        lambda x: x.chunk(2, 1)[-1],
        lambda x: F.pad(x, (1, 0, 0, 1)),
        lambda x: F.pad(x, (0, 0, 0, 0, 1, 1)),
        lambda x: F.max_pool2d(x, 2),
        lambda x: F.avg_pool2d(x, kernel, stride),
        lambda x: F.avg_pool2d(x, 3, 1, 1),
        lambda x: F.interpolate(x, scale_factor=2),
        lambda x: x * x.mean((2, 3), keepdim=True).sigmoid(),
        lambda x: x.mean(3, keepdim=True),
        lambda x: x @ x.mT,
        _overwrite,
    ]
    kind = rng.choice(
        [weighted, weighted, activations, functions, functions, [lambda: _norm(channels)]][: 5 + (rng.random() < 0.3)]
    )
    return Lambda(rng.choice(kind)) if kind is functions else rng.choice(kind)()


def _binary(rng):
    return Lambda(
        rng.choice(
            [
                torch.add,
                torch.sub,
                torch.mul,
                torch.maximum,
                *[lambda *pair: torch.cat(pair, 1)] * 3,
                lambda x, y: (x + y).relu(),
            ]
        )
    )


class Graph(nn.Module):
    def __init__(self, layers, wiring):
        super().__init__()
        self.layers, self.wiring = nn.ModuleList(layers), wiring

    def forward(self, x):
        values = [x]
        for layer, sources in zip(self.layers, self.wiring, strict=True):
            values.append(layer(*(values[source] for source in sources)))
        return values[-1]


def graph(seed):
    """Layers are drawn until one fits, so a seed always gives the same graph, and a working one."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    values, layers, wiring = [torch.randn(1, rng.choice([1, 3, 4]), rng.choice([1, 6, SIZE]), SIZE)], [], []
    depth = rng.randint(3, 7)
    while len(layers) < depth:
        last = len(values) - 1
        sources = [last, rng.randrange(last)] if last and rng.random() < 0.35 else [last]
        layer = (_binary(rng) if sources[1:] else _unary(rng, values[last])).eval()
        try:
            result = layer(*(values[source] for source in sources)).detach()
        except RuntimeError:
            continue
        if 4 <= result.numel() <= 2048 and result.std() > 0.02:
            values.append(result)
            layers.append(layer)
            wiring.append(sources)
    return Graph(layers, wiring).eval(), (values[0],)
