"""Functions and options of the kinds that the lowerings are for, several to a model."""

import torch
import torch.nn.functional as F
from layers import Net, trained
from torch import nn

PICTURE, TOKENS, SIGNAL = (1, 4, 6, 6), (1, 4, 8), (1, 4, 12)
MATRIX = torch.linspace(-1, 1, 48).view(8, 6).sin()


def each(*layers):
    """Given as text, so that they are made after the seed is set."""
    return lambda: [trained(x) if "Norm" in type(x).__name__ else x for x in (eval(text, vars(nn)) for text in layers)]


VARIANTS = {
    "recurrent stacks": (
        (3, 2, 8),
        each("GRU(8, 4, 2, bidirectional=True)", "RNN(8, 4, 2, nonlinearity='relu', bias=False)"),
        lambda x, gru, rnn: (*gru(x), *rnn(x)),
    ),
    "recurrent states": (
        (2, 1, 8),
        each("LSTM(8, 8, bidirectional=True)", "LSTM(8, 6, proj_size=3)"),
        lambda x, given, projected: (given(x, (x.tanh(), x))[0], *given(x)[1], projected(x)[0]),
    ),
    "transposed": (
        PICTURE,
        each(
            "ConvTranspose2d(4, 4, 3, (3, 2), 1, (2, 1), groups=2)",
            "ConvTranspose2d(4, 2, 3, 2, dilation=2)",
            "Sequential(ConvTranspose2d(4, 2, 4, 4), BatchNorm2d(2), ReLU())",
            "ConvTranspose2d(4, 2, 4, 2, 1)",
            "ConvTranspose2d(4, 4, 3, 2, 1, groups=4)",
        ),
        lambda x, *layers: [layer(x) for layer in layers],
    ),
    "volumes": (
        (2, 2, 5, 4, 4),
        each("Conv3d(2, 4, 3, 2, 1, groups=2)", "Sequential(Conv3d(2, 3, (1, 3, 3)), BatchNorm3d(3), ReLU())"),
        lambda x, *layers: [layer(x) for layer in layers],
    ),
    "products": (
        TOKENS,
        list,
        lambda x: (
            MATRIX[:5, :4] @ x,
            x[0] @ x[0].T,
            x @ MATRIX[:, 0],
            torch.einsum("vw,btv->bwt", MATRIX, x),
            torch.einsum("bqd,bkd->bqk", x, x.tanh()),
            x.view(2, 2, 8) @ MATRIX.view(2, 8, 3),
        ),
    ),
    "spreads": (
        TOKENS,
        list,
        lambda x: (x.std(-1), x.var(1, unbiased=False), (x - x.mean(1, True)) / (x.std(1, keepdim=True) + 0.5)),
    ),
    "norms": (
        PICTURE,
        each("LayerNorm([6, 6])", "GroupNorm(2, 4)"),
        lambda x, layer, group: (layer(x), group(x), F.normalize(x), x.norm(1, -1), F.cosine_similarity(x, x + 1)),
    ),
    "nearest": (
        PICTURE,
        list,
        lambda x: (
            F.interpolate(x, (9, 4)),
            F.interpolate(x, scale_factor=(1, 3)),
            F.interpolate(x, (8, 8), mode="nearest-exact"),
            F.interpolate(x[0], scale_factor=2),
            F.interpolate(x, scale_factor=5),
        ),
    ),
    "bilinear": (
        PICTURE,
        list,
        lambda x: (
            F.interpolate(x, (9, 7), mode="bilinear"),
            F.interpolate(x, scale_factor=3, mode="bilinear", align_corners=True),
            F.interpolate(x, scale_factor=4, mode="bilinear"),
            F.interpolate(x, scale_factor=0.5, mode="bilinear"),
            F.interpolate(x[0], 10, mode="linear", align_corners=True),
        ),
    ),
    "tables": (
        TOKENS,
        list,
        lambda x: (
            x * F.softplus(x).tanh(),
            x.sign() * x.abs().log1p(),
            x + x.sin() ** 2,
            (x > 0).float() * x,
            torch.special.erfc(x),
            x.masked_fill(x < 0, 0.0),
            torch.exp2(x.tanh()),
        ),
    ),
    "selections": (
        TOKENS,
        list,
        lambda x: (
            torch.where(x > x.roll(1, 1), x, x.roll(1, 1)),
            torch.where((x > 0) & (x.roll(1, 2) > 0), x * x.roll(1, 2), 0.0),
            torch.where(MATRIX.T[:4] > 0, x, x.tanh()),
            (x > 0.0) * x.roll(1, 1) * x,
            *x.max(2),
        ),
    ),
    "choices": (TOKENS, list, lambda x: (x.argmax(-1), *x.topk(2), x > 0.25, x.argmin(1))),
    "sums": (
        PICTURE,
        list,
        lambda x: (x.sum(1), x.sum((2, 3)), x.cumsum(2), x.mean((1, 3)), x.logsumexp(1), x.log_softmax(1)),
    ),
    "extremes": (PICTURE, list, lambda x: (x - x.max(), x.min(2)[0], x.amax(1), x.amin((2, 3)), x / x.abs().max())),
    "pools": (
        (2, 4, 12),
        list,
        lambda x: (
            F.max_pool1d(x, 3, 2, 1),
            F.avg_pool1d(x, 5, 2, 2, count_include_pad=False),
            F.avg_pool1d(x, 3, 2, 1, ceil_mode=True),
            F.max_pool1d(x, 2, 1, dilation=2),
            F.adaptive_avg_pool1d(x, 1),
            F.avg_pool2d(x, 2, divisor_override=3),
            F.avg_pool1d(x, 11, 1, 5),
        ),
    ),
    "batches": (
        (3, 4, 6, 6),
        list,
        lambda x: (
            x.mean((2, 3)),
            F.adaptive_avg_pool2d(x, 1),
            F.interpolate(x, scale_factor=2),
            F.avg_pool2d(x, 3, 2, 1),
        ),
    ),
}


def variant(text):
    torch.manual_seed(0)
    shape, layers, function = VARIANTS[text]
    parts = {"before": nn.Linear(shape[-1], shape[-1]), "layers": nn.ModuleList(layers())}
    return Net(lambda s, x: tuple(function(s.before(x), *s.layers)), **parts).eval(), (torch.randn(shape) * 2,)
