"""Defines the facts that explain a failure. Only a build that has failed in that way gathers them."""

from typing import Literal

from qpipe.facts import Facts, Origin

Cause = Literal["weights", "unseen", "trimmed", "zeros", "shared", "channels", "outliers", "offset", "steps"]
"""Clipped values are `unseen` if calibration never met such values, and `trimmed` if the observer left them out."""


class Loss(Facts):
    """Describes what one layer loses, by rounding either its weights or its result."""

    origin: Origin | None
    what: str
    cause: Cause
    why: str
    shares: list[float]
    """If nothing else is rounded, this share of each output's error remains."""


class LossFacts(Facts):
    losses: list[Loss]

    def worst(self, output: int | None) -> list[tuple[Loss, float]]:
        """Ranks the losses by their share of one output's error, or by their largest share of any."""
        shares = ((x, max(x.shares) if output is None else x.shares[output]) for x in self.losses)
        return sorted((pair for pair in shares if pair[1]), key=lambda pair: -pair[1])


class LiveTensor(Facts):
    what: str
    origin: Origin | None = None
    bytes: int


class Peak(Facts):
    """Describes the moment at which a memory is fullest."""

    memory: str
    method: str
    bytes: int
    layers: list[Origin]
    """These run at that moment. There are several if they take turns row by row."""
    call: str = "the NPU's work"
    """This names what runs, if it is no layer of the model."""
    tensors: list[LiveTensor]


class ScratchFacts(Facts):
    peaks: list[Peak]
    """These are of the partition that needs most: its scratch, and its fast scratch if it has one."""
