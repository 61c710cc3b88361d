"""Models with integer arithmetic, indices and control flow, which Arm's partitioner leaves to portable kernels."""

import torch
from cases import Net, Net2, case
from stateful import Resettable
from torch import nn


@case
def every_fourth():
    """The counter of the manual's page on state."""

    def step(s, x):
        s.frames.copy_((s.frames + 1) % 4)
        s.kept.copy_(torch.where(s.frames == 0, s.l(x), s.kept))
        return s.kept + s.l(x)

    return Net(step, l=nn.Linear(8, 6), frames=torch.zeros(1, dtype=torch.int32), kept=torch.zeros(1, 6)), torch.randn(
        1, 8
    )


@case
def ring_buffer():
    def step(s, x):
        s.ring[s.at] = s.l(x)
        s.at.copy_((s.at + 1) % 5)
        return s.head(s.ring.flatten()[None]) + s.ring[s.at - 1][:, :3]

    buffers = {"ring": torch.zeros(5, 6), "at": torch.zeros(1, dtype=torch.int64)}
    return Net(step, l=nn.Linear(8, 6), head=nn.Linear(30, 3), **buffers), torch.randn(1, 8)


def counted(use, start=0, dtype=torch.int64):
    def step(s, x):
        s.count += 1
        return use(s, s.l(x))

    buffers = {"count": torch.tensor([start], dtype=dtype), "table": torch.randn(7, 5)}
    return Net(step, l=nn.Linear(8, 5), **buffers), torch.randn(1, 8)


@case
def long_count():
    """Its counter passes the end of 32 bits on the fourth call."""
    return counted(
        lambda s, y: torch.where(s.count > 2**31, y, -y) + s.table[s.count % 7] + s.count / 2**31, start=2**31 - 4
    )


@case
def positions():
    return counted(lambda s, y: y + (s.count.float() * torch.linspace(0.5, 2, 5)).sin(), dtype=torch.int32)


@case
def fading():
    return counted(lambda s, y: y + y / s.count + s.count.cos(), dtype=torch.int32)


@case
def compared_buffers():
    """It compares its buffers themselves with numbers, before it writes them."""

    def step(s, x):
        y = torch.where(s.count > 2, s.l(x), s.last.abs()) + torch.where(s.last > 9, 1.0, s.last)
        s.count += 1
        s.last.copy_(s.l(x))
        return y

    return Net(step, l=nn.Linear(8, 5), count=torch.zeros(1, dtype=torch.int32), last=torch.zeros(1, 5)), torch.randn(
        1, 8
    )


@case
def sine_of_a_class():
    return Net(lambda s, x: (y := s.l(x)) + x.argmax(-1, True).int().sin() * y, l=nn.Linear(8, 5)), torch.randn(1, 8)


@case
def index_arithmetic():
    def step(s, x, i):
        j = i - 7
        parts = (
            j % 3,
            j // -2,
            torch.fmod(j, 4),
            (-j).clamp(-2, 5),
            j.abs() * 1000,
            torch.where(j != 1, i, j),
            j & 6,
        )
        return s.l(x), torch.stack(parts).int(), (j < 0) | (j >= 3), s.e(i)

    return Net2(step, l=nn.Linear(8, 4), e=nn.Embedding(12, 4)), torch.randn(1, 8), torch.arange(12).view(2, 6)


@case
def choices():
    def step(s, x):
        y = s.l(x)
        return y.argmax(-1), y.argmin(-1), y.argmax(), y > 0.1

    return Net(step, l=nn.Linear(8, 10)), torch.randn(3, 8)


@case
def top_three():
    return Net(lambda s, x: s.l(x).topk(3), l=nn.Linear(8, 10)), torch.randn(2, 8)


@case
def branching():
    def step(s, x):
        return torch.cond(x.sum() > 0, lambda y: y.tanh(), lambda y: y * 0.5, (s.l(x),))

    return Net(step, l=nn.Linear(8, 4)), torch.randn(1, 8)


@case
def unchanged():
    """Its outputs are its input, a view of it, and one tensor twice."""
    return Net(lambda s, x: (x, x.t(), y := s.l(x), y), l=nn.Linear(8, 4)), torch.randn(2, 8)


@case
def running_maximum():
    return Net(lambda s, x: s.rank(s.l(x)), l=nn.Linear(8, 4), rank=Net(lambda _, y: y.cummax(-1).values)), torch.randn(
        1, 8
    )


@case
def every_other_class():
    return Net(lambda s, x: s.l(x).argmax(-1)[:, 1::2], l=nn.Linear(8, 3)), torch.randn(2, 6, 8)


@case
def restarted_positions():
    def step(s, x):
        s.count += 1
        return s.l(x) + (s.count * 0.5).sin() + s.table[s.count % 7]

    buffers = {"count": torch.tensor(0), "table": nn.Parameter(torch.randn(7, 5))}
    return Resettable(step, l=nn.Linear(8, 5), **buffers), torch.randn(1, 8)


@case
def passed_position():
    """Its second output is to feed its second input."""

    def step(s, x, at):
        return s.l(x) + (at * 0.5).sin() + s.table[at % 7], at + 1

    return Net2(step, l=nn.Linear(8, 5), table=torch.randn(7, 5)), torch.randn(1, 8), torch.zeros(1, dtype=torch.int64)


@case
def timestamped():
    """It takes the time in milliseconds, and gives that of the next call."""

    def step(s, x, time):
        return s.l(x) + (time % 1000 / 159).sin(), time + 10

    return Net2(step, l=nn.Linear(8, 5)), torch.randn(1, 8), torch.tensor([2**33])


@case
def scalar_positions():
    """Its indices have no axes, and one of them is negative."""

    def step(s, x):
        s.ring[:, s.at] = s.l(x)
        s.at.copy_((s.at + 1) % 5)
        return s.head(s.ring.flatten(1)) + s.ring[:, s.at - 1, :3]

    buffers = {"ring": torch.zeros(1, 5, 6), "at": torch.tensor(0)}
    return Net(step, l=nn.Linear(8, 6), head=nn.Linear(30, 3), **buffers), torch.randn(1, 8)


@case
def scalar_sums():
    """It adds to a row that an index of no axes picks."""

    def step(s, x):
        s.ring[s.at].mul_(0.5).add_(s.l(x)[0])
        s.at.copy_((s.at + 1) % 5)
        return s.head(s.ring.flatten())

    buffers = {"ring": torch.zeros(5, 6), "at": torch.tensor(0)}
    return Net(step, l=nn.Linear(8, 6), head=nn.Linear(30, 3), **buffers), torch.randn(1, 8)


@case
def scalar_count():
    """Its counter has no axes, and passes the end of 32 bits on the fourth call."""

    def step(s, x):
        s.count += 1
        return torch.where(s.count > 2**31, s.l(x), -s.l(x)) + s.table[s.count % 7]

    return Net(step, l=nn.Linear(8, 5), count=torch.tensor(2**31 - 4), table=torch.randn(7, 5)), torch.randn(1, 8)
