"""Ordinary models that Vela, the quantizer or the 16-bit tables get wrong."""

import torch
import torch.nn.functional as F
from cases import Net, Net2, case
from torch import nn


@case
def skip_connection():
    def body(s, x):
        return s.head(torch.cat([near := s.encode(x).relu(), s.decode(F.avg_pool2d(near, 2))], 1))

    parts = {"encode": nn.Conv2d(2, 6, 3, padding=1), "decode": nn.ConvTranspose2d(6, 5, 2, 2)}
    return Net(body, **parts, head=nn.Conv2d(11, 3, 1)), torch.randn(1, 2, 6, 10)


@case
def minimum_between_others():
    return Net2(lambda s, x, y: torch.cat([x, torch.minimum(s.l(x), y), y], 1), l=nn.Linear(6, 6)), *torch.randn(
        2, 3, 6
    )


@case
def causal_gate():
    return Net(lambda s, x: F.pad(s.c(x).sigmoid(), (3, 0)), c=nn.Conv1d(3, 6, 1)), torch.randn(1, 3, 10)


@case
def channel_extremes():
    def body(s, x):
        y = s.a(x)
        return s.b(torch.cat([y.mean(1, True), y.amax(1, True), y.amin(1, True)], 1))

    return Net(body, a=nn.Conv2d(3, 8, 1), b=nn.Conv2d(3, 4, 1)), torch.randn(1, 3, 5, 7)


@case
def few_channels_joined():
    body = lambda s, x: torch.cat([F.hardtanh(s.c(x), -0.5, 1.0), x], 1)  # noqa: E731
    return Net(body, c=nn.Conv2d(3, 3, 3, padding=1)), torch.randn(1, 3, 12, 12)


@case
def distance_features():
    return Net2(lambda s, x, y: s.l(torch.cat([x, (x - y).abs()], 1)), l=nn.Linear(32, 4)), *torch.randn(2, 4, 16)


@case
def branches():
    body = lambda s, x: torch.cond(x.sum() > 0, s.a, s.b, (x,))  # noqa: E731
    return Net(body, a=nn.Linear(8, 4), b=nn.Linear(8, 4)), torch.randn(1, 8)


def _trained(norm):
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.data.uniform_(0.5, 1.5)
    return norm


@case
def tower_with_two_norms():
    parts = {"c": nn.Conv2d(3, 4, 3), "m": _trained(nn.BatchNorm2d(4)), "n": _trained(nn.BatchNorm2d(4))}
    return Net2(lambda s, x, y: (s.m(s.c(x)), s.n(s.c(y))), **parts), torch.randn(1, 3, 6, 6), torch.randn(1, 3, 4, 4)


@case
def linear_with_one_norm():
    parts = {"l": nn.Linear(6, 6), "n": _trained(nn.BatchNorm1d(6))}
    return Net(lambda s, x: s.l(s.n(s.l(x)).relu()), **parts), torch.randn(2, 6)


@case
def convolution_twice():
    return Net(lambda s, x: s.c(s.c(x).relu()), c=nn.Conv2d(4, 4, 3, padding=1)), torch.randn(1, 4, 6, 6)


@case
def row_convolution_twice():
    return Net2(lambda s, x, y: s.c(x) + s.c(y * 4), c=nn.Conv1d(4, 4, 3)), *torch.randn(2, 1, 4, 6)


@case
def linear_twice():
    return Net(lambda s, x: s.l(s.l(x).relu()), l=nn.Linear(6, 6)), torch.randn(2, 6)


@case
def norm_beside_a_skip():
    body = lambda s, x: (y := s.c(x)) + s.n(y).relu()  # noqa: E731
    return Net(body, c=nn.Conv2d(3, 4, 3), n=_trained(nn.BatchNorm2d(4))), torch.randn(1, 3, 6, 6)


@case
def two_norms_in_a_row():
    layers = nn.Conv2d(3, 4, 3), *(_trained(nn.BatchNorm2d(4)) for _ in range(3))
    return nn.Sequential(*layers), torch.randn(1, 3, 6, 6)


@case
def norms_of_the_input():
    return nn.Sequential(*(_trained(nn.BatchNorm2d(4)) for _ in range(3))), torch.randn(1, 4, 6, 6)


def _uneven_tokens(norm, gain=20):
    gains = torch.tensor([gain, 1, 2, 1.0]).view(1, 4, 1)
    return Net(lambda s, x: norm(s, x * s.gains), gains=gains, n=nn.LayerNorm(48)), torch.randn(1, 4, 48)


@case
def uneven_layer_norm():
    return _uneven_tokens(lambda s, x: s.n(x))


@case
def uneven_rms_norm():
    return _uneven_tokens(lambda s, x: x * torch.rsqrt((x * x).mean(-1, True) + 1e-6))


@case
def uneven_division():
    return _uneven_tokens(lambda s, x: x / (x * x).sum(-1, True).sqrt())


@case
def even_layer_norm():
    return _uneven_tokens(lambda s, x: s.n(x), gain=2)


@case
def counted_choice():
    def body(s, x):
        s.calls.add_(1)
        mask = s.l(x) > 0
        mask &= x > -1
        return s.calls + 0, s.l(x).argmax(1) + s.calls, mask, torch.cond(x.sum() > 0, torch.argmax, torch.argmin, (x,))

    return Net(body, l=nn.Linear(8, 8), calls=torch.zeros(1, dtype=torch.int64)), torch.randn(1, 8)


@case
def norm_after_a_computed_weight():
    layer = nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 4, 3))
    return nn.Sequential(layer, _trained(nn.BatchNorm2d(4))), torch.randn(1, 3, 6, 6)


@case
def gated_linear():
    """Both operands of a product come from one layer, and the first is the half that is written last."""

    def body(s, x):
        value, gate = s.a(x).chunk(2, -1)
        return s.b(gate * value)

    return Net(body, a=nn.Linear(64, 256), b=nn.Linear(128, 10)), torch.randn(1, 64)


@case
def gated_linear_in_order():
    """Vela gets this one right, until its operands are swapped."""
    net = Net(lambda s, x: s.b(torch.mul(*s.a(x).chunk(2, -1))), a=nn.Linear(64, 256), b=nn.Linear(128, 10))
    return net, torch.randn(1, 64)


@case
def folded_rows():
    """The lower half of a feature map is added to its upper half."""

    def body(s, x):
        y = s.a(x)
        return s.b(y[:, :, 8:] + y[:, :, :8])

    return Net(body, a=nn.Conv2d(4, 16, 3, padding=1), b=nn.Conv2d(16, 4, 1)), torch.randn(1, 4, 16, 16)
