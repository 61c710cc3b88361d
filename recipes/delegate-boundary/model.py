"""`roll` falls apart into a view, which is delegated, and a gather, which is not."""

import torch


class Rolled(torch.nn.Linear):
    def __init__(self):
        torch.manual_seed(0)  # the weights are random on purpose
        super().__init__(8, 8)

    def forward(self, x):
        return super().forward(x).roll(1)


def samples(seed):
    return torch.randn(64, 4, 8, generator=torch.manual_seed(seed))
