"""The spec's `interface:` section."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat

from qpipe.spec.fields import Listed, Lower, Section

Dtype = Annotated[
    Literal["float", "int8", "uint8", "int16"], BeforeValidator(lambda x: "float" if x == "float32" else x), Lower
]
_WithoutNulls = BeforeValidator(lambda x: {k: v for k, v in x.items() if v is not None} if isinstance(x, dict) else x)
"""`null` removes a port that a spec has inherited."""


class OutputInterface(Section):
    """How the program gives one of the model's outputs."""

    dtype: Dtype | None = None
    """By default `quantizer.io`."""
    layout: Annotated[Literal["channels-first", "channels-last"], Lower] = "channels-first"
    """`channels-last` moves axis 1 to the end, as in `[1, H, W, C]`. `channels-first` is the model's own order."""


class InputInterface(OutputInterface):
    """How the program takes one of the model's inputs."""

    mean: Annotated[Annotated[list[float], Field(min_length=1)], Listed] | None = None
    """With this or `std`, the program takes pixels from 0 to 255 and gives the model `(x / 255 - mean) / std`. One
    value, or one per channel."""
    std: Annotated[Annotated[list[PositiveFloat], Field(min_length=1)], Listed] | None = None
    """One value, or one per channel."""


class InterfaceSpec(Section):
    """What firmware sees. It changes only the program: data is still given as the model takes it."""

    inputs: Annotated[dict[str, InputInterface], _WithoutNulls] = {}
    """By the names that the report gives."""
    outputs: Annotated[dict[str, OutputInterface], _WithoutNulls] = {}
    """Likewise."""

    def dtypes(self) -> dict[tuple[str, str], str]:
        """Those that are set, by side and name."""
        sides: dict[str, Mapping[str, OutputInterface]] = {"inputs": self.inputs, "outputs": self.outputs}
        return {(side, name): x.dtype for side, ports in sides.items() for name, x in ports.items() if x.dtype}

    def only(self, *keys: str) -> Self:
        """What a step needs of it, so that a change to the rest does not run that step again."""
        sides = {
            side: {name: kept for name, port in ports.items() if (kept := {k: v for k, v in port.items() if k in keys})}
            for side, ports in self.model_dump(exclude_defaults=True).items()
        }
        return self.model_validate(sides)
