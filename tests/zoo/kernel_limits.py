"""Ordinary layers that reach a call which CMSIS-NN's C code gets wrong."""

import torch
from cases import Net, Net2, case
from torch import nn


@case
def ceiling_by_channel():
    return Net2(lambda s, x, y: torch.minimum(y, x)), torch.randn(2, 3, 4, 5), torch.randn(3, 1, 1)


@case
def cropping_deconvolution():
    return nn.ConvTranspose2d(4, 3, 3, 2, 2), torch.randn(2, 4, 5, 6)


@case
def sparse_deconvolution():
    return nn.ConvTranspose2d(4, 3, (2, 1), (3, 4), bias=False), torch.randn(1, 4, 3, 4)


@case
def deep_cropping_deconvolution():
    return nn.ConvTranspose2d(20, 3, 2, 2, (1, 3)), torch.randn(1, 20, 5, 6)


@case
def long_depthwise():
    return nn.Conv1d(3, 6, 5, 2, 7, 3, groups=3), torch.randn(1, 3, 70001)


@case
def long_column():
    return nn.Conv2d(2, 3, (3, 2), padding=1), torch.randn(1, 2, 65540, 1)


@case
def long_deconvolution():
    return nn.ConvTranspose2d(17, 1, (1, 3), (1, 2), (0, 1)), torch.randn(1, 17, 1, 33000)


@case
def wide_matrix():
    return Net(lambda s, x: s.l(x.t()), l=nn.Linear(8, 2)), torch.randn(8, 9400)


@case
def wide_matrices():
    return Net(lambda s, x: s.l(x.transpose(2, 3)), l=nn.Linear(5, 2)), torch.randn(2, 2, 5, 16400)


@case
def tall_padding():
    return nn.Conv2d(4, 4, (1, 3), padding=(2, 1), groups=4), torch.randn(1, 4, 5, 5)


@case
def dilated_pointwise():
    return nn.Conv2d(4, 3, 1, (1, 2), dilation=(2, 1)), torch.randn(1, 4, 1, 8)


@case
def grouped_without_bias():
    return nn.Conv2d(4, 6, 3, groups=2, bias=False), torch.randn(1, 4, 5, 5)


@case
def doubling_deconvolution():
    """Right from CMSIS-NN 8.0.0 on."""
    return nn.ConvTranspose2d(4, 3, 4, 2, 1), torch.randn(1, 4, 5, 5)


@case
def single_pixel():
    return nn.Conv2d(64, 64, 1), torch.randn(1, 64, 1, 1)


@case
def long_softmax():
    return Net(lambda s, x: torch.softmax(s.l(x), -1), l=_steep(nn.Linear(8, 600))), torch.randn(2, 8)


def _steep(layer):
    layer.weight.data *= 6
    return layer
