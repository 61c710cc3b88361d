"""Models whose error one SQNR over a whole output hides, and healthy ones that look much like them."""

import torch
from cases import Net, case
from torch import nn

Seq = nn.Sequential


def _mlp(outputs, gains=1.0, offsets=0.0, bias=True):
    head = nn.Linear(16, outputs, bias)
    with torch.no_grad():
        head.weight *= torch.as_tensor(gains).reshape(-1, 1)
        if bias:
            head.bias.copy_(head.bias * torch.as_tensor(gains) + torch.as_tensor(offsets))
    return Seq(nn.Linear(8, 16), nn.ReLU(), head)


@case
def boxes_and_scores():
    """One linear layer gives four coordinates in pixels and three scores."""
    return _mlp(7, [400.0] * 4 + [1.0] * 3, bias=False), torch.randn(1, 8)


@case
def pressure_forecast():
    """The offset is added after the last layer."""
    return Net(lambda s, x: s.l(x) * 3 + 1013, l=_mlp(2)), torch.randn(1, 8)


@case
def weather():
    """Three quantities with offsets of their own, from the statistics that the model was trained with."""
    mean, std = torch.tensor([101325.0, 21.0, -3.0]), torch.tensor([300.0, 2.0, 0.1])
    return Net(lambda s, x: s.l(x) * s.std + s.mean, l=_mlp(3), mean=mean, std=std), torch.randn(1, 8)


@case
def sensors():
    """It takes readings in their own units, and normalises them itself."""
    mean, std = torch.tensor([1013.0, 20, 50, 0] * 2), torch.tensor([5.0, 3, 10, 1] * 2)
    return Net(lambda s, x: s.l((x - s.mean) / s.std), l=_mlp(4), mean=mean, std=std), mean[None].clone()


@case
def position():
    """A latitude and a longitude, to both sides of zero."""
    return _mlp(2, 0.01, [48.1, -122.3]), torch.randn(1, 8)


@case
def joint_angles():
    """They lie like class scores, but one scale would leave each a constant."""
    return _mlp(6, 0.003, [1.5, -1.2, 0.7, -0.4, 2.0, -2.2]), torch.randn(1, 8)


@case
def landmarks():
    """One confidence after many coordinates."""
    return _mlp(41, [200.0] * 40 + [0.5], [100.0] * 40 + [0.5]), torch.randn(1, 8)


@case
def in_place_offset():
    def body(s, x):
        y = s.l(x)
        y += 273.15
        return y.clamp(min=0)

    return Net(body, l=_mlp(1)), torch.randn(1, 8)


@case
def detector():
    """A convolution and its batch norm give boxes and a logit, which are decoded and joined again."""
    norm = nn.BatchNorm2d(5)
    norm.weight.data = torch.tensor([300.0] * 4 + [2.0])

    def body(s, x):
        y = s.head(x).flatten(2)
        return torch.cat([y[:, :4] + 160, y[:, 4:].sigmoid()], 1)

    return Net(body, head=Seq(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 5, 1), norm)), torch.randn(1, 3, 6, 6)


@case
def depth_and_mask():
    """Channels of unlike size from a transposed convolution."""
    head = nn.ConvTranspose2d(4, 2, 2, 2)
    with torch.no_grad():
        head.weight[:, 0] *= 900
    return Seq(nn.Conv2d(3, 4, 3), nn.ReLU(), head), torch.randn(1, 3, 6, 6)


@case
def two_outputs():
    """Only the second needs the repair."""
    return Net(lambda s, x: (s.a(x), s.b(x)), a=_mlp(4), b=_mlp(1, 1.0, 500.0)), torch.randn(1, 8)


@case
def pooled_boxes():
    """A pool lies between the last layer and the output."""
    head = nn.Conv2d(3, 7, 1)
    with torch.no_grad():
        head.weight[:4] *= 400
    return Seq(head, nn.AdaptiveAvgPool2d(1), nn.Flatten()), torch.randn(1, 3, 4, 4)


@case
def split_boxes():
    """The scores are an output of their own, after a softmax."""
    body = lambda s, x: ((y := s.l(x))[:, :4], y[:, 4:].softmax(1))  # noqa: E731
    return Net(body, l=_mlp(7, [400.0] * 4 + [3.0] * 3)), torch.randn(1, 8)


@case
def boxes_that_are_read_again():
    body = lambda s, x: (y := s.l(x), s.more(y))  # noqa: E731
    return Net(body, l=_mlp(7, [400.0] * 4 + [1.0] * 3), more=nn.Linear(7, 2)), torch.randn(1, 8)


class _Smoothed(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = _mlp(2, [40.0, 2.0], [101325.0, 21.0])
        self.register_buffer("mean", torch.zeros(1, 8))

    def forward(self, x):
        self.mean.copy_(0.5 * self.mean + 0.5 * x)
        return self.head(self.mean)

    def now(self, x):
        return self.head(x)


@case
def smoothed_forecast():
    """Two methods share the last layer, and one of them has state."""
    return _Smoothed(), torch.randn(1, 8)


@case
def hidden_offset():
    """The pressure is lost in the first layer, which no scale of an output can mend."""
    up, down = nn.Linear(8, 8), nn.Linear(8, 8)
    for layer, offset in ((up, 5000), (down, -5000)):
        nn.init.eye_(layer.weight), nn.init.constant_(layer.bias, offset)
    return Seq(up, down, _mlp(2, [40.0, 2.0], [101325.0, 21.0])), torch.randn(1, 8)


@case
def rare_probabilities():
    """Healthy: most classes never get more than a trace."""
    return Seq(_mlp(12, 4.0, [4.0] * 3 + [-12.0] * 9), nn.Softmax(1)), torch.randn(1, 8)


@case
def dead_features():
    """Healthy: a backbone's pooled features, some of which are hardly ever on."""
    layer = nn.Conv2d(3, 16, 3)
    layer.bias.data[:4] = -1.6
    return Seq(layer, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()), torch.randn(1, 3, 8, 8)


@case
def deep_and_untrained():
    """Its scores are hardly more than the last bias, which is no fault of the program's."""
    hidden = [layer for _ in range(8) for layer in (nn.Linear(16, 16), nn.ReLU())]
    return Seq(*hidden, nn.Linear(16, 10)), torch.randn(1, 16)


@case
def deep_features():
    hidden = [layer for _ in range(10) for layer in (nn.Linear(64, 64), nn.ReLU())]
    return Seq(*hidden), torch.randn(1, 64)


@case
def deep_channels():
    hidden = [layer for _ in range(10) for layer in (nn.Conv2d(8, 8, 1), nn.ReLU())]
    return Seq(*hidden), torch.randn(1, 8, 4, 4)


@case
def rectified_forecast():
    """A ReLU keeps two quantities from going under zero."""
    return Seq(_mlp(2, [40.0, 2.0], [101325.0, 290.0]), nn.ReLU()), torch.randn(1, 8)


def _sensitive():
    return Net(lambda s, x: torch.sin(100 * s.mix(x)), mix=nn.Linear(16, 8))


@case
def float_front_end():
    return Net(lambda s, x: s.fc(s.front(x)), front=_sensitive(), fc=nn.Linear(8, 4)), torch.randn(1, 16)


@case
def float_front_end_after_moves():
    """An integer layer reads the input too."""
    body = lambda s, x: s.fc(s.front(x.transpose(1, 2).flatten(1))) + s.skip(x.flatten(1))  # noqa: E731
    return Net(body, front=_sensitive(), fc=nn.Linear(8, 4), skip=nn.Linear(16, 4)), torch.randn(1, 4, 4)


class _Overlapping(nn.Module):
    def __init__(self):
        super().__init__()
        self.front, self.fc = _sensitive(), nn.Linear(8, 4)
        self.register_buffer("last", torch.zeros(1, 8))

    def forward(self, x):
        window = torch.cat([self.last, x.to(torch.float32)], 1)
        self.last.copy_(x)
        return self.fc(self.front(window))


@case
def float_front_end_with_state():
    """The input reaches the float layer through a cast, and a call later through a buffer."""
    return _Overlapping(), torch.randn(1, 8)


@case
def float_layers_around_a_move():
    body = lambda s, x: s.fc(s.front(s.front_too(x).view(1, 4, 4).transpose(1, 2).reshape(1, 16)))  # noqa: E731
    return Net(body, front_too=nn.Linear(16, 16), front=_sensitive(), fc=nn.Linear(8, 4)), torch.randn(1, 16)
