"""Makes the iterations that verification runs before the user's samples, to reach what those would not."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from qpipe.facts import Axis, Port
from qpipe.facts.signature import ProgramSignature
from qpipe.worker.ir import eager

_ITERATIONS = 3
"""This many iterations run before a command, and again after it."""


def prelude(signature: ProgramSignature, first: Sequence[eager.Sample]) -> Iterator[eager.Sample]:
    """Yields other sizes, and then for each command: the first samples after a restart, and again after the command."""
    yield from at_other_sizes(signature, first)
    for number in range(1, len(signature.commands) + 1):
        for event in (eager.RESTART, number):
            yield from (eager.with_event(first[at % len(first)], 0 if at else event) for at in range(_ITERATIONS))


def repeats(signature: ProgramSignature) -> Iterator[tuple[str, range, range]]:
    """Yields each command, with the iterations before it and those after it."""
    for index, name in enumerate(signature.commands):
        start = len(_sizes(signature)) + 2 * _ITERATIONS * index
        yield name, range(start, start + _ITERATIONS), range(start + _ITERATIONS, start + 2 * _ITERATIONS)


def at_other_sizes(signature: ProgramSignature, samples: Sequence[eager.Sample]) -> Iterator[eager.Sample]:
    for index, size in enumerate(_sizes(signature)):
        yield tuple(
            resized(x, port, size) for x, port in zip(samples[index % len(samples)], signature.inputs, strict=True)
        )


def _sizes(signature: ProgramSignature) -> list[Callable[[Axis], int]]:
    """Lists the greatest, the least, the second least and the middle size, and then each of several at its least."""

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
    """Cuts a tensor short, or repeats it, along each axis that varies."""
    for varying in port.varies:
        tensor = tensor.index_select(varying.axis, torch.arange(size(varying)) % tensor.shape[varying.axis])
    return tensor
