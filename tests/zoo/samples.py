"""Samples distributed like a zoo model's example inputs."""

import importlib

import torch


def like(model, count, seed, gain=1, args=None):
    module, _, name = model.partition(":")
    _, examples = getattr(importlib.import_module(module), name)(**args or {})
    torch.manual_seed(seed)
    for _ in range(count):
        yield tuple(_draw(example) * gain if example.is_floating_point() else _draw(example) for example in examples)


def _draw(example):
    if not example.is_floating_point():
        return example.flatten()[torch.randint(example.numel(), example.shape)]
    return torch.rand_like(example) * example.max() if example.min() >= 0 else torch.randn_like(example) * example.std()
