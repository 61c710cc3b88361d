"""Other spellings of the faults in cases.py. Several share a model, as separate outputs, to save builds."""

import math

import torch
import torch.nn.functional as F
from cases import Net, Net2, case
from torch import nn

# Each takes a tensor of shape [1, 4, 4, 6].
MOVES = {
    "adjoint": lambda x: x.adjoint(),
    "as_strided": lambda x: x.as_strided((4, 3), (24, 2), 1),
    "atleast_3d": lambda x: torch.atleast_3d(x[0, 0]),
    "broadcast_to": lambda x: x.broadcast_to(2, 4, 4, 6),
    "channel_shuffle": lambda x: F.channel_shuffle(x, 2),
    "chunk": lambda x: x.chunk(2, 1)[1],
    "clone": lambda x: x.clone().transpose(1, 2).contiguous(),
    "column_stack": lambda x: torch.column_stack([x[0, 0], x[0, 1]]),
    "concat": lambda x: torch.concat([x, x[:, :1]], 1),
    "detach": lambda x: x.detach()[:, 1:],
    "diagonal": lambda x: x.diagonal(0, 1, 2),
    "dropout2d": lambda x: F.dropout2d(x, 0.5, False)[:, 1:],
    "dsplit": lambda x: x.dsplit(2)[1],
    "dstack": lambda x: torch.dstack([x, x[:, :, :1]]),
    "expand_as": lambda x: x[:, :1].expand_as(x),
    "flatten": lambda x: x.flatten(1, 2),
    "flip": lambda x: x.flip(3),
    "fliplr": lambda x: x.fliplr(),
    "flipud": lambda x: x[0].flipud(),
    "hsplit": lambda x: x.hsplit(2)[0],
    "hstack": lambda x: torch.hstack([x, x[:, :1]]),
    "index": lambda x: x[:, [2, 0]],
    "index_select": lambda x: x.index_select(3, torch.tensor([5, 0, 1])),
    "moveaxis": lambda x: x.moveaxis(1, 3),
    "movedim": lambda x: x.movedim(3, 1),
    "mT": lambda x: x.mT,
    "narrow": lambda x: x.narrow(3, 1, 3),
    "pad_circular": lambda x: F.pad(x, (1, 1, 1, 0), "circular"),
    "pad_crop": lambda x: F.pad(x, (-1, 1)),
    "pad_reflect": lambda x: F.pad(x, (1, 2, 1, 1), "reflect"),
    "pad_replicate": lambda x: F.pad(x, (2, 1, 0, 1), "replicate"),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
    "pixel_unshuffle": lambda x: F.pixel_unshuffle(x, 2),
    "ravel": lambda x: x.ravel(),
    "repeat": lambda x: x.repeat(1, 2, 1, 1),
    "repeat_interleave": lambda x: x.repeat_interleave(2, 2),
    "reshape_as": lambda x: x.reshape_as(x.mT),
    "roll": lambda x: x.roll(1),
    "roll_axes": lambda x: x.roll((1, -2), (2, 3)),
    "rot90": lambda x: x.rot90(1, (2, 3)),
    "select_scatter": lambda x: x.select_scatter(x[:, 0], 1, 2),
    "slice_scatter": lambda x: x.slice_scatter(x[..., :2], 3, 3, 5),
    "split": lambda x: x.split([1, 3], 1)[1],
    "squeeze": lambda x: x.squeeze(),
    "stack": lambda x: torch.stack([x[:, 0], x[:, 2]], -1),
    "strided_slice": lambda x: x[..., 1::2],
    "swapaxes": lambda x: x.swapaxes(1, 3),
    "swapdims": lambda x: x.swapdims(1, 2),
    "T": lambda x: x[0, 0].T,
    "tensor_split": lambda x: x.tensor_split([1, 3], 3)[1],
    "tile": lambda x: x.tile(2),
    "to_float": lambda x: x.float().type_as(x)[:, 1:],
    "unbind": lambda x: x.unbind(1)[2],
    "unflatten": lambda x: x.unflatten(3, (2, 3))[0],
    "unfold": lambda x: x[0].unfold(2, 3, 2),
    "view_as": lambda x: x.view_as(x.mT),
    "vsplit": lambda x: x[0].vsplit(2)[1],
    "vstack": lambda x: torch.vstack([x[0], x[0, :1]]),
}

ACTIVATIONS = {
    "relu6": F.relu6,
    "relu6_": lambda x: F.relu6(x, inplace=True),
    "clip": lambda x: x.clip(-0.5, 0.5),
    "clamp_": lambda x: x.clamp_(0, 1),
    "clamp_min": lambda x: x.clamp_min(0),
    "clamp_max": lambda x: x.clamp_max(0.3),
    "hardtanh": lambda x: F.hardtanh(x, -0.2, 0.7),
    "hardtanh_of_whole_numbers": lambda x: F.hardtanh(x, 0, 1),
    "threshold": lambda x: F.threshold(x, 0, 0),
    "expit": torch.special.expit,
    "sigmoid_": lambda x: x.sigmoid_(),
    "multiply": lambda x: torch.multiply(x, x),
}

SCALARS = {
    "add": lambda x: x + 1.5,
    "rsub": lambda x: 2 - x,
    "mul": lambda x: x * -0.3,
    "div": lambda x: x / 3,
    "neg": lambda x: -x,
    "mul_": lambda x: x.mul_(2),
    "square": lambda x: x**2,
    "abs": torch.abs,
    "leaky_relu": F.leaky_relu,
    "elu": F.elu,
    "hardsigmoid": F.hardsigmoid,
    "hardswish": F.hardswish,
    "lone_hardswish": lambda x: F.hardswish(x.mT) + F.hardswish(x + x).mT,
    "softplus": F.softplus,
    "affine": lambda x: (x * 2 + 1).relu() / 4,
}


def each(functions, names=None):
    """One convolution for each function, so that their ranges stay apart."""
    names = names or list(functions)
    convolutions = nn.ModuleList(nn.Conv2d(4, 4, 1) for _ in names)
    net = Net(lambda s, x: {name: functions[name](c(x)) for name, c in zip(names, s.c, strict=True)}, c=convolutions)
    return net, torch.randn(1, 4, 4, 6)


@case
def moves():
    return Net(
        lambda s, x: (lambda y: {name: move(y) for name, move in MOVES.items()})(s.c(x)), c=nn.Conv2d(4, 4, 1)
    ), torch.randn(1, 4, 4, 6)


@case
def activations():
    return each(ACTIVATIONS)


@case
def scalars():
    return each(SCALARS)


@case
def unfused():
    """Clamps whose range is shared with something wider, after several producers."""

    def body(s, x):
        flat = x.flatten(2)
        return (
            torch.cat([s.relu6(s.a(x) * 1), x * 4], 1),
            torch.cat([F.hardtanh(s.b(x), 0, 0.5), x], 1),
            F.pad(F.relu(s.c(x)), (1, 1), value=-1.0),
            torch.cat([F.relu(s.d(x) + x), x], 1),
            torch.cat([F.relu(s.e(flat)), flat], 1),
            torch.maximum(F.relu(s.f(x)), x),
            torch.stack([s.g(flat).clamp(-0.2, 0.4), flat]),
        )

    parts = {name: nn.Conv2d(4, 4, 1) for name in "abcdf"}
    return Net(body, relu6=nn.ReLU6(), e=nn.Conv1d(4, 4, 1), g=nn.Linear(16, 16), **parts), torch.randn(1, 4, 4, 4)


@case
def slightly_negative():
    """The lost ReLU lets through only a few steps, which a further convolution then mixes."""
    net = Net2(
        lambda s, x, y: s.d(torch.cat([F.relu(s.c(x)), y - 0.03], 1)),
        c=nn.Conv2d(4, 4, 3, padding=1),
        d=nn.Conv2d(8, 4, 1),
    )
    return net, torch.randn(1, 4, 8, 8), torch.rand(1, 4, 8, 8)


@case
def writes_through_views():
    def body(s, x):
        a, b, c, d = (layer(x) for layer in s.l)
        a[0] = 0
        b[:, ::2] *= 2
        c.view(-1)[3:9].relu_()
        d.T[1].add_(x[:, 0])
        e = torch.zeros(4, 12)
        e[:, 2:10] = x
        return a, b, c, d, e

    return Net(body, l=nn.ModuleList(nn.Linear(8, 8) for _ in range(4))), torch.randn(4, 8)


@case
def streaming_state():
    """A sliding window that starts at zero, and an average that is updated in place."""

    def step(s, x):
        window = torch.cat([s.window[..., 1:], x], -1)
        s.window.copy_(window)
        y = s.c(window).flatten(1)
        s.mean.mul_(0.5).add_(y * 0.5)
        return y + s.mean

    return Net(step, c=nn.Conv1d(4, 6, 3), window=torch.zeros(1, 4, 3), mean=torch.ones(1, 6)), torch.randn(1, 4, 1)


@case
def masks():
    causal = torch.ones(6, 6).triu(1).bool()

    def body(s, x, keep):
        a, b, c, d = (layer(x) for layer in s.l)
        return (
            (a + s.added).softmax(-1),
            torch.where(s.causal, -1e4, b).softmax(-1),
            c.masked_fill(s.causal, -math.inf).softmax(-1),
            (d + (1 - keep.float()) * -1e9).softmax(-1),
            F.scaled_dot_product_attention(a[None], b[None], c[None], is_causal=True),
        )

    layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(4))
    net = Net2(body, l=layers, causal=causal, added=causal * -1e9)
    return net, torch.randn(1, 6, 6), torch.tensor([[[1, 1, 0, 1, 0, 1]]], dtype=torch.bool)


@case
def probabilities_last():
    def body(s, x):
        return torch.cat([s.b(x), s.a(x).softmax(-1)], -1), torch.stack(
            [s.c(x).softmax(-1).view(4, 16), s.d(x).view(4, 16)]
        )

    return Net(body, **{name: nn.Linear(8, 8) for name in "abcd"}), torch.randn(8, 8)


@case
def named_padding():
    def body(s, x):
        return s.a(x), s.b(x), s.c(x.flatten(2)), s.d(x.flatten(2)), s.e(x)

    parts = {
        "a": nn.Conv2d(4, 4, 3, padding="same"),
        "b": nn.Conv2d(4, 4, (2, 3), padding="same", dilation=(1, 2), groups=4),
        "c": nn.Conv1d(4, 4, 4, padding="same"),
        "d": nn.Conv1d(4, 4, 3, padding="same", dilation=2),
        "e": nn.Conv2d(4, 4, 3, padding="valid"),
    }
    return Net(body, **parts), torch.randn(1, 4, 6, 6)


@case
def wide_strides():
    def body(s, x):
        pooled = F.avg_pool2d(x, 4), F.max_pool2d(x, 5, 5), F.max_pool2d(x, 3, 4, 1), F.adaptive_avg_pool2d(x, 2)
        return *pooled, s.a(x), s.b(x), s.c(x.flatten(2)), s.d(x), F.avg_pool1d(x.flatten(2), 6)

    parts = {
        "a": nn.Conv2d(4, 4, 7, 4, 3),
        "b": nn.Conv2d(4, 4, 3, (6, 1), 1, groups=4),
        "c": nn.Conv1d(4, 4, 8, 4, 2),
        "d": nn.Conv2d(4, 8, 4, 4),
    }
    return Net(body, **parts), torch.randn(1, 4, 12, 12)


@case
def computed_weights():
    def body(s, x):
        flat = x.flatten(1)
        masked = F.conv2d(x, s.kernel * s.mask, s.bias * 2)
        return s.normed(x), masked, flat @ s.matrix, F.linear(flat, s.matrix.T), torch.addmm(s.bias, flat, s.matrix)

    normed = nn.utils.parametrizations.weight_norm(nn.Conv2d(2, 4, 3))
    parameters = {
        name: nn.Parameter(torch.randn(shape))
        for name, shape in (("kernel", (4, 2, 3, 3)), ("bias", (4,)), ("matrix", (32, 4)))
    }
    return Net(body, normed=normed, mask=torch.ones(3, 3).tril(), **parameters), torch.randn(1, 2, 4, 4)


@case
def row_convolutions():
    def body(s, x):
        return s.a(x), s.b(x), s.c(x[:, :1])

    return Net(body, a=nn.Conv1d(4, 8, 4, 3), b=nn.Conv1d(4, 8, 7, 2, 3), c=nn.Conv1d(1, 16, 9, 4, 4)), torch.randn(
        1, 4, 32
    )


@case
def squeeze_and_excite():
    def body(s, x):
        y = s.c(x)
        return y * F.hardsigmoid(s.gate(y.mean((2, 3), keepdim=True))) + s.shift

    return Net(
        body, c=nn.Conv2d(4, 8, 1), gate=nn.Conv2d(8, 8, 1), shift=nn.Parameter(torch.randn(8, 1, 1))
    ), torch.randn(1, 4, 5, 5)


@case
def preactivation():
    norm = nn.BatchNorm2d(8)
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    net = Net(
        lambda s, x: s.b(F.relu(s.norm(torch.cat([x, s.a(x)], 1)))),
        a=nn.Conv2d(4, 4, 1),
        norm=norm,
        b=nn.Conv2d(8, 4, 1),
    )
    return net, torch.randn(1, 4, 5, 5)
