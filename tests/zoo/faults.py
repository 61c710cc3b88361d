"""Models that are wrong, awkward or unusual in one way each."""

import os
import time

import torch
import torch.nn.functional as F
from cases import Net, Net2, case
from torch import nn


class Counter(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls


@case
def python_state():
    return Counter(4, 4), torch.randn(1, 4)


@case
def branches_on_data():
    return Net(lambda s, x: s.l(x) if x.sum() > 0 else x, l=nn.Linear(4, 4)), torch.ones(1, 4)


@case
def no_kernel():
    return Net(lambda s, x: torch.lgamma(s.l(x).abs() + 1), l=nn.Linear(4, 4)), torch.randn(1, 4)


@case
def two_partitions():
    return Net(lambda s, x: s.b(s.a(x).softmax(-1)), a=nn.Linear(8, 8), b=nn.Linear(8, 4)), torch.randn(2, 8)


@case
def uneven_padding():
    return nn.Sequential(nn.ZeroPad2d((0, 1, 1, 2)), nn.Conv2d(3, 8, (4, 3), 2), nn.ReLU()), torch.randn(1, 3, 11, 12)


@case
def other_axes():
    def body(s, x):
        y = s.c(x)
        return y.softmax(1), F.avg_pool1d(y, 2), F.max_pool1d(y, 2), y.mean(-1), F.adaptive_max_pool1d(y, 2)

    return Net(body, c=nn.Conv1d(4, 4, 1)), torch.randn(1, 4, 8)


@case
def padded_channels():
    return Net(lambda s, x: s.c(F.pad(x, (0, 0, 0, 0, 1, 1)) + x), c=nn.Conv2d(3, 2, 1)), torch.randn(1, 1, 2, 8)


@case
def padded_thin_tensors():
    """It pads a grey picture before a portable kernel, and a batch of single pixels along all its axes."""

    def step(s, x):
        grey = F.pad(x.tanh(), (1, 1, 2, 0)).tanh()[:, :, 1:]
        return grey, F.pad(x.tanh().reshape(4, 4, 1, 1), (0, 1, 1, 0, 2, 0, 0, 1)).flatten()

    return Net(step), torch.randn(1, 1, 2, 8)


@case
def padded_product():
    return Net(lambda s, x: F.pad(x * x, (1, 1))[:, :, 1:].tanh()), torch.randn(1, 4, 8, 8)


@case
def linear_bottleneck():
    norm = nn.BatchNorm2d(4)
    nn.init.constant_(norm.weight, -3)
    return nn.Sequential(nn.Conv2d(3, 4, 1), norm, nn.Conv2d(4, 2, 1)).eval(), torch.randn(1, 3, 4, 4)


@case
def ill_scaled():
    """The second layer makes one channel 300 times too large, and the third undoes that."""
    layers = [nn.Linear(16, 16) for _ in range(4)]
    with torch.no_grad():
        layers[1].weight[0] *= 300
        layers[2].weight[:, 0] /= 300
        for layer in layers:
            layer.bias.zero_()
    return nn.Sequential(*layers), torch.randn(4, 16)


@case
def named_like_html():
    net = nn.Sequential()
    net.add_module("<img src=x onerror=alert(1)>", nn.Linear(4, 4))
    return net, torch.randn(1, 4)


@case
def rich_signature():
    """An integer input, an input that is overwritten, and a dict of outputs."""

    def body(s, tokens, x):
        y = s.l(s.e(tokens).sum(1) + x.relu_())
        return {"logits": y, "probabilities": y.softmax(-1)}

    return Net2(body, e=nn.Embedding(10, 8), l=nn.Linear(8, 8)), torch.tensor([[1, 7, 4]]), torch.randn(1, 8)


def misbehaving(how="fine", width=4):
    if how == "crashes":
        os.abort()
    if how == "hangs":
        time.sleep(600)
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, width), nn.Linear(width, 4)), (torch.randn(1, 4),)


@case
def xnnpack_patterns():
    """The three things that XNNPACK finds by matching an exported pattern."""

    def forward(s, x):
        y = F.interpolate(s.norm(s.c(x)).relu(), scale_factor=2, mode="bilinear")
        return F.scaled_dot_product_attention(y, y, y, torch.zeros(8, 8))

    return Net(forward, c=nn.Conv2d(2, 2, 1), norm=nn.BatchNorm2d(2)).eval(), torch.randn(1, 2, 4, 4)


@case
def every_ordinary_operator():
    """Those of a float model for which the graph is decomposed once."""

    def body(s, x):
        y = s.norm(s.conv(F.pad(x, (1, 1, 0, 2)))).relu_()
        y = F.hardtanh(F.dropout(y, training=False).relu()) - x.tanh() * x.clamp(-1, 2).sigmoid()
        y = F.dropout(F.hardtanh_(y.add_(x), -0.5, 2.0), training=False, inplace=True)
        pools = torch.cat([F.max_pool2d(y, 2), F.avg_pool2d(y, 2), F.adaptive_avg_pool2d(y, 2)], 1)
        z = s.linear(s.row(pools.flatten(2)).transpose(1, 2).reshape(1, -1)).softmax(-1)
        moved = y.permute(0, 2, 3, 1)[:, 1:, 0].unsqueeze(2).squeeze(2)
        return z.view(2, 2), (moved.exp() + 1).reciprocal(), y.sum(1), y.amax(2), y.mean((2, 3))

    layers = {"conv": nn.Conv2d(4, 4, 3), "row": nn.Conv1d(12, 2, 1), "linear": nn.Linear(8, 4)}
    return Net(body, **layers, norm=nn.BatchNorm2d(4)).eval(), torch.randn(1, 4, 4, 4)


@case
def every_kernel():
    """One call of each CMSIS-NN kernel that has a rule of its own."""

    def body(s, x):
        y = s.depthwise(s.conv(x))
        z = F.pad(y + x, (1, 0, 0, 1)).sigmoid()
        return F.max_pool2d(y, 2), F.avg_pool2d(y, 2), s.up(y), z, s.linear(x.flatten(1)).softmax(-1)

    convolutions = {"conv": nn.Conv2d(4, 4, 3, padding=1), "depthwise": nn.Conv2d(4, 4, 3, padding=1, groups=4)}
    net = Net(body, **convolutions, up=nn.ConvTranspose2d(4, 2, 2, 2), linear=nn.Linear(64, 4))
    return net, torch.randn(1, 4, 4, 4)


@case
def whole_bounds():
    return Net(lambda s, x: s.l(x).view(2, 16).clamp(0, 1), l=nn.Linear(8, 8)), torch.randn(4, 8)


@case
def joined_negation():
    return Net(lambda s, x: torch.cat([-s.l(x), 3 * x], 1), l=nn.Linear(32, 32)), torch.randn(4, 32)


@case
def every_kind_of_value():
    """Lists of tensors, of optional tensors and of floats, a string, and a kernel that takes temporary memory."""

    def forward(s, x):
        y = torch.cat([F.gelu(x, approximate="tanh"), x], 1)[:, s.rows]
        y = F.interpolate(y, scale_factor=2.0, mode="bilinear").flatten(1)
        return tuple(torch.topk(y, 3))

    return Net(forward, rows=torch.tensor([0, 3, 2])), torch.randn(1, 2, 4, 4)


@case
def selected_tanh():
    return Net(lambda s, x: torch.where(x > 0, s.l(x).tanh(), s.l(x) * 0.5), l=nn.Linear(8, 8)), torch.randn(4, 8)
