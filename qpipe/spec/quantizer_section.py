"""The spec's `quantizer`, and the rules that pick parts of a model."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from qpipe.errors import Invalid
from qpipe.spec.fields import Lower, Section

Scheme = Literal["a8w8", "a16w8", "a8w4"]


class Rule(Section):
    """Picks the operators that match all of its keys."""

    module: str | None = None
    """A glob over module names. It also matches everything inside such a module."""
    type: str | None = None
    """A module's class, such as `Conv2d`."""
    op: str | None = None
    """An operator, as the model or the edge graph names it."""

    @model_validator(mode="after")
    def _selects(self) -> Self:
        if self.module is None and self.type is None and self.op is None:
            raise Invalid("a rule needs a module, a type or an op", 'for example, {module: "head"}')
        return self


class Override(Rule):
    """Other settings for part of the model."""

    scheme: Annotated[Literal[Scheme, "float"], Lower] | None = None
    """By default the quantizer's."""
    per_channel: bool | None = None
    """By default the quantizer's."""


class QuantizerSpec(Section):
    """Post-training quantization."""

    scheme: Annotated[Scheme, Lower] = "a8w8"
    """Bits for activations and for weights."""
    per_channel: bool = True
    """A weight scale for each output channel, where the target's kernel takes one."""
    observer: Annotated[Literal["histogram", "minmax", "percentile"], Lower] = "histogram"
    """How an activation's range is chosen. `percentile` keeps the middle 99.98% of the values."""
    io: Annotated[Literal["float", "int8", "uint8", "int16"], Lower] = "float"
    """The type of the program's inputs and outputs, but for those that `interface` gives another."""
    overrides: list[Override] = []
    """The last match wins."""
