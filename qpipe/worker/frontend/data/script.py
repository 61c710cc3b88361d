"""The rounds that verification runs before the user's own, to reach what those would not."""

from collections.abc import Iterator, Sequence

from qpipe.facts.signature import Signature
from qpipe.worker.ir import eager

_STEPS = 3
"""That run before a command, and again after it."""


def prelude(signature: Signature, first: Sequence[eager.Sample]) -> Iterator[eager.Sample]:
    """For each command: the first samples from the initial state, the command, and the same samples again."""
    for number in range(1, len(signature.commands) + 1):
        for cue in (eager.RESTART, number):
            yield from (eager.cued(first[at % len(first)], 0 if at else cue) for at in range(_STEPS))


def repeats(signature: Signature) -> Iterator[tuple[str, range, range]]:
    """Each command, with the rounds before it and those after it."""
    for index, name in enumerate(signature.commands):
        start = 2 * _STEPS * index
        yield name, range(start, start + _STEPS), range(start + _STEPS, start + 2 * _STEPS)
