"""Holds what a board that runs the validation firmware has answered."""

from typing import Literal, Self

from qpipe.facts import Facts
from qpipe.facts.numerics import RunnerFacts

Cause = Literal["port", "no-firmware", "build", "link", "silence", "status", "outputs"]


class BoardFault(Facts):
    cause: Cause
    problem: str
    method: str | None = None


class BoardFacts(RunnerFacts):
    """Compares the program on a board with the same program on the host, and with the quantized graph."""

    fault: BoardFault | None = None
    is_as_on_host: bool = False
    """Every output is the host's, so whatever has been judged of those holds for these."""
    counter: str | None = None
    """This counter of the core's measured the cycles."""
    cycles: dict[str, int] = {}
    """Each method has the median of its calls, unless they were too long for the counter."""

    @property
    def if_unjudged(self) -> Self | None:
        """Gives these facts if the outputs differ from the host's, and only a tolerance can say whether they may."""
        return None if self.fault or self.is_as_on_host else self
