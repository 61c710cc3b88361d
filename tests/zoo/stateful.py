"""Models with state, or with further methods. The example inputs are `forward`'s."""

import importlib

import torch
from cases import Net, case
from torch import nn


class Resettable(Net):
    def reset(self):
        for buffer in self.buffers():
            buffer.zero_()


@case
def window():
    """A causal convolution."""

    def step(s, x):
        frames = torch.cat([s.history, x.unsqueeze(-1)], -1)
        s.history.copy_(frames[..., 1:])
        return s.c(frames).relu().flatten(1)

    return Resettable(step, c=nn.Conv1d(8, 6, 4), history=torch.zeros(1, 8, 3)), torch.randn(1, 8)


@case
def assigned():
    """Its buffer is given a new tensor, and is read after that."""

    def step(s, x):
        s.hidden = s.cell(x, s.hidden)
        return s.head(s.hidden)

    return Resettable(step, cell=nn.GRUCell(8, 16), head=nn.Linear(16, 4), hidden=torch.zeros(1, 16)), torch.randn(1, 8)


@case
def delay_line():
    """One buffer is copied to another."""

    def step(s, x):
        result = (y := s.l(x)) + s.older
        s.older.copy_(s.newer)
        s.newer.copy_(y)
        return result

    return Net(step, l=nn.Linear(8, 6), newer=torch.ones(1, 6), older=torch.zeros(1, 6)), torch.randn(1, 8)


class Primed(nn.Module):
    """Each method reads what another has written."""

    def __init__(self):
        super().__init__()
        self.step, self.context = nn.Linear(8, 6), nn.Linear(16, 6)
        self.register_buffer("memory", torch.zeros(1, 6))
        self.register_buffer("last", torch.zeros(1, 6))

    def forward(self, x):
        y = self.step(x) + self.memory + self.last
        self.last.copy_(y * 0.5)
        return y

    def prime(self, z):
        self.memory.copy_(3 * self.context(z))

    def peek(self):
        return self.last + self.memory

    @torch.no_grad()
    def fade(self):
        self.last.mul_(0.5)

    def idle(self):
        pass


@case
def primed():
    return Primed(), torch.randn(1, 8)


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 16))
        self.mixer = nn.Linear(16, 16)
        self.decoder = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 8))

    def encode(self, x):
        return self.mixer(self.encoder(x))

    def decode(self, z):
        return self.decoder(self.mixer(z))

    def forward(self, x):
        return self.decode(self.encode(x))


@case
def autoencoder():
    return Autoencoder(), torch.randn(1, 8)


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTMCell(8, 16), nn.Linear(16, 4)

    def forward(self, x, h, c):
        h, c = self.cell(x, (h, c))
        return self.head(h), h, c


@case
def passed_state():
    return Cell(), torch.randn(1, 8), torch.randn(1, 16), torch.randn(1, 16)


class Behind(nn.Linear):
    def __init__(self, other):
        super().__init__(8, 4)
        self.other = other

    def second(self, *inputs):
        return self.other(*inputs)


def behind(model):
    """A healthy `forward`, with another model of the zoo as its method `second`."""
    module, _, name = model.partition(":")
    other, _ = getattr(importlib.import_module(module), name)()
    return Behind(other).eval(), (torch.randn(1, 8),)
