"""A skip connection: the ReLU's result shares its range with a signed tensor."""

import torch


class Skip(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)  # the weights are random on purpose
        self.conv = torch.nn.Conv2d(4, 4, 3, padding=1)

    def forward(self, x):
        return torch.cat([self.conv(x).relu(), x], dim=1)


def samples(seed):
    return torch.randn(32, 4, 8, 8, generator=torch.manual_seed(seed))
