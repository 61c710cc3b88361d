"""Softmax over the first axis of a 2 by 2 tensor."""

import torch


def softmax():
    return torch.nn.Softmax(dim=0)


def samples(seed, spread=1.0):
    """One array of shape (32, 2, 2). Fed whole, it would calibrate a softmax over 32 values instead of 2."""
    return torch.randn(32, 2, 2, generator=torch.manual_seed(seed)) * spread
