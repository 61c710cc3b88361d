"""The rounds that verification runs before the user's own, to reach what those would not."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from qpipe.facts import Axis, Port
from qpipe.facts.signature import ProgramSignature
from qpipe.worker.ir import eager

_ITERATIONS = 3
"""That run before a command, and again after it."""


def prelude(signature: ProgramSignature, first: Sequence[eager.Sample]) -> Iterator[eager.Sample]:
    """Other sizes. Then for each command: the first samples from the initial state, the command, and those again."""
    yield from at_other_sizes(signature, first)
    for number in range(1, len(signature.commands) + 1):
        for event in (eager.RESTART, number):
            yield from (eager.with_event(first[at % len(first)], 0 if at else event) for at in range(_ITERATIONS))


def repeats(signature: ProgramSignature) -> Iterator[tuple[str, range, range]]:
    """Each command, with the rounds before it and those after it."""
    for index, name in enumerate(signature.commands):
        start = len(_sizes(signature)) + 2 * _ITERATIONS * index
        yield name, range(start, start + _ITERATIONS), range(start + _ITERATIONS, start + 2 * _ITERATIONS)


def at_other_sizes(signature: ProgramSignature, samples: Sequence[eager.Sample]) -> Iterator[eager.Sample]:
    for index, size in enumerate(_sizes(signature)):
        yield tuple(
            resized(x, port, size) for x, port in zip(samples[index % len(samples)], signature.inputs, strict=True)
        )


def _sizes(signature: ProgramSignature) -> list[Callable[[Axis], int]]:
    """The greatest, the least, the next and the middle; and of several sizes, each by itself at its least."""

    def least_of(name: str) -> Callable[[Axis], int]:
        return lambda x: x.min if x.name == name else x.max

    names = list(dict.fromkeys(x.name for port in signature.inputs for x in port.varies))
    together: list[Callable[[Axis], int]] = [
        lambda x: x.max,
        lambda x: x.min,
        lambda x: x.min + 1,
        lambda x: (x.min + x.max) // 2,
    ]
    return [*together, *map(least_of, names if len(names) > 1 else ())] if names else []


def resized(tensor: Tensor, port: Port, size: Callable[[Axis], int]) -> Tensor:
    """Cut short, or repeated."""
    for varying in port.varies:
        tensor = tensor.index_select(varying.axis, torch.arange(size(varying)) % tensor.shape[varying.axis])
    return tensor
