"""A linear layer on faint inputs, where the bias is most of the result."""

import torch


def classifier():
    torch.manual_seed(0)  # the weights are random on purpose
    return torch.nn.Linear(64, 10)


def samples(seed):
    return torch.rand(32, 64, generator=torch.manual_seed(seed)) * 0.01
