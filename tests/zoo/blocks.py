"""The blocks of pretrained networks, small, and with the uneven channels that training leaves."""

import torch
import torch.nn.functional as F
from cases import Net, case
from torch import nn

Seq = nn.Sequential


def _spread(layer, reader, low=0.04, high=20):
    """Makes two of a layer's channels loud and the others quiet, and has its reader even them out."""
    gain = low * torch.logspace(0, 1, len(layer.weight))
    gain[:2] = high
    with torch.no_grad():
        layer.weight *= gain.view(-1, *[1] * (layer.weight.dim() - 1))
        layer.bias *= gain
        is_depthwise = getattr(reader, "groups", 1) > 1
        reader.weight *= 4 / gain.view(-1, *[1] * (reader.weight.dim() - 2 + is_depthwise))


def _stem(activation):
    """As MobileNetV3's trained stem: channels whose sizes span 500 to 1, and a depthwise layer that evens them out."""
    stem, depthwise = nn.Conv2d(3, 16, 3, 2, 1), nn.Conv2d(16, 16, 3, padding=1, groups=16, bias=False)
    _spread(stem, depthwise)
    tail = nn.Conv2d(16, 32, 1, bias=False), nn.ReLU(), nn.Conv2d(32, 32, 3, bias=False), nn.ReLU()
    return Seq(stem, activation, depthwise, nn.ReLU(), *tail, nn.Conv2d(32, 8, 1, bias=False)), torch.randn(
        1, 3, 16, 16
    )


@case
def uneven_relu():
    return _stem(nn.ReLU())


@case
def uneven_hardswish():
    return _stem(nn.Hardswish())


@case
def uneven_gelu():
    first, second = nn.Linear(8, 32), nn.Linear(32, 8, bias=False)
    _spread(first, second)
    return Seq(first, nn.GELU(), second), torch.randn(1, 6, 8)


@case
def inverted_residual():
    """MobileNetV3's block, with its gate, and a classifier after it."""

    def body(s, x):
        x = F.max_pool2d(s.stem(x).relu(), 2)
        y = F.hardswish(s.depthwise(F.silu(s.expand(x))))
        y = y * F.hardsigmoid(s.excite(s.squeeze(y.mean((2, 3), keepdim=True)).relu()))
        return s.head(torch.cat([x, x + s.project(y)], 1).flatten(1))

    parts = {
        "stem": nn.Conv2d(3, 8, 3, padding=1),
        "expand": nn.Conv2d(8, 16, 1),
        "depthwise": nn.Conv2d(16, 16, 3, padding=1, groups=16),
        "squeeze": nn.Conv2d(16, 4, 1),
        "excite": nn.Conv2d(4, 16, 1),
        "project": nn.Conv2d(16, 8, 1),
        "head": nn.Linear(16 * 16, 6),
    }
    return Net(body, **parts), torch.randn(1, 3, 8, 8)


@case
def convnext_block():
    """Patches, a norm over channels, and a layer scale that spans three decades."""

    def body(s, x):
        x = s.patches(x)
        y = s.down(F.gelu(s.up(s.norm(s.depthwise(x).permute(0, 2, 3, 1)))))
        return x + y.permute(0, 3, 1, 2) * s.gain

    parts = {
        "patches": nn.Conv2d(3, 16, 4, 4),
        "depthwise": nn.Conv2d(16, 16, 3, padding=1, groups=16),
        "norm": nn.LayerNorm(16),
        "up": nn.Linear(16, 32),
        "down": nn.Linear(32, 16),
        "gain": torch.logspace(-2, 1, 16).view(-1, 1, 1),
    }
    return Net(body, **parts), torch.randn(1, 3, 16, 16)


def _transformer(quiet):
    """One layer gives queries, keys and values. Half of the tokens are `quiet` times as large as the others."""

    def body(s, x):
        x = s.embed(x) * s.sizes
        query, key, value = s.qkv(s.first(x)).reshape(1, 16, 3, 2, 8).permute(2, 0, 3, 1, 4).unbind(0)
        x = x + s.out(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).reshape(1, 16, 16)) * quiet
        return s.head(s.last(x + s.down(F.gelu(s.up(s.second(x)))) * quiet))

    layers = {"embed": (4, 16), "qkv": (16, 48), "out": (16, 16), "up": (16, 32), "down": (32, 16), "head": (16, 4)}
    parts = {name: nn.Linear(*sizes) for name, sizes in layers.items()}
    parts |= {name: nn.LayerNorm(16) for name in ("first", "second", "last")}
    return Net(body, sizes=torch.tensor([1, quiet] * 8).view(-1, 1), **parts), torch.randn(1, 16, 4)


@case
def transformer_block():
    return _transformer(1)


@case
def quiet_tokens():
    """The variance of the quiet tokens is a thousandth of the others'."""
    return _transformer(0.03)


@case
def norm_after_norm():
    """The second norm's mean is zero but for rounding, as at the start of an untrained Swin transformer."""
    return Seq(nn.Linear(4, 16), nn.LayerNorm(16), nn.LayerNorm(16), nn.Linear(16, 4)), torch.randn(1, 12, 4)


@case
def window_mask():
    """A mask that is built in `forward` from nothing but the input's type, as torchvision's Swin builds its own."""

    def body(s, x):
        regions = x.new_zeros(6)
        regions[3:] = 1
        apart = regions[None] - regions[:, None]
        return ((y := s.l(x)) @ y.mT + apart.masked_fill(apart != 0, -100.0)).softmax(-1) @ y

    return Net(body, l=nn.Linear(4, 8)), torch.randn(1, 6, 4)


@case
def squeezed_picture():
    """The picture is higher than any kernel."""
    return Net(
        lambda s, x: s.excite(s.conv(x).mean((2, 3))), conv=nn.Conv2d(3, 16, 1), excite=nn.Linear(16, 4)
    ), torch.rand(1, 3, 80, 20)
