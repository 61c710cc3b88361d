"""Models the spec's `interface:` section."""

from collections.abc import Collection, Mapping
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat

from qpipe.errors import Invalid, Key
from qpipe.spec.fields import Listed, Lower, Section

Dtype = Annotated[
    Literal["float", "int8", "uint8", "int16"], BeforeValidator(lambda x: "float" if x == "float32" else x), Lower
]
FORWARD = "forward"
_WithoutNulls = BeforeValidator(lambda x: {k: v for k, v in x.items() if v is not None} if isinstance(x, dict) else x)
"""Lets `null` remove a port that a spec has inherited."""


class PortInterface(Section):
    """Holds the settings that inputs and outputs have in common."""

    dtype: Dtype | None = None
    """Firmware sees this type, which defaults to `quantizer.io`."""
    layout: Annotated[Literal["channels-first", "channels-last"], Lower] = "channels-first"
    """`channels-last` moves axis 1 to the end, as in `[1, H, W, C]`. `channels-first` is the model's own order."""


class OutputInterface(PortInterface):
    """Says how the program returns one of the model's outputs."""

    feeds: str | None = None
    """Firmware copies the output to this input for the next call. Write `method.input` for an input of another method.
    The two get the same type, layout, scale and zero point."""


class InputInterface(PortInterface):
    """Says how the program takes one of the model's inputs."""

    mean: Annotated[Annotated[list[float], Field(min_length=1)], Listed] | None = None
    """With this or `std`, the program takes pixels from 0 to 255 and gives the model `(x / 255 - mean) / std`. Give one
    value, or one per channel."""
    std: Annotated[Annotated[list[PositiveFloat], Field(min_length=1)], Listed] | None = None
    """The program divides by this, after it subtracts `mean`. Give one value, or one per channel."""


class InterfaceSpec(Section):
    """Sets what firmware sees. It changes only the program: data is still given as the model takes it."""

    inputs: Annotated[dict[str, InputInterface], _WithoutNulls] = {}
    """Each entry configures one input, under the name that the report gives it."""
    outputs: Annotated[dict[str, OutputInterface], _WithoutNulls] = {}
    """Each entry configures one output, under the name that the report gives it."""

    def dtypes(self) -> dict[tuple[str, str], str]:
        """Lists the types that the spec sets, by side and name."""
        sides: dict[str, Mapping[str, PortInterface]] = {"inputs": self.inputs, "outputs": self.outputs}
        return {(side, name): x.dtype for side, ports in sides.items() for name, x in ports.items() if x.dtype}

    @property
    def feeds(self) -> dict[str, str]:
        """Maps each output that feeds an input to that input."""
        return {name: port.feeds for name, port in self.outputs.items() if port.feeds}

    def only(self, *keys: str) -> Self:
        """Keeps only the settings that a step needs, so that a change to the others does not run it again."""
        sides = {
            side: {name: kept for name, port in ports.items() if (kept := {k: v for k, v in port.items() if k in keys})}
            for side, ports in self.model_dump(exclude_defaults=True).items()
        }
        return self.model_validate(sides)


def label(method: str, name: str) -> str:
    """Gives a port, or a call in the model, a name that is unique across all methods."""
    return name if method == FORWARD else f"{method}.{name}"


def key_of(side: str, port: str, methods: Collection[str]) -> Key:
    """Finds where a spec has the settings for the port with this label."""
    method, _, name = port.partition(".")
    return ("methods", method, "interface", side, name) if name and method in methods else ("interface", side, port)


def joined(interfaces: Mapping[str, InterfaceSpec]) -> InterfaceSpec:
    """Merges the interfaces of all methods, by port label. A setting at either end of a `feeds` applies to both."""
    inputs = {label(method, name): x for method, own in interfaces.items() for name, x in own.inputs.items()}
    outputs = {}
    for method, own in interfaces.items():
        for name, output in own.outputs.items():
            if output.feeds:
                owner, _, rest = output.feeds.partition(".")
                fed = label(owner, rest) if rest and owner in interfaces else label(method, output.feeds)
                key = (*key_of("outputs", label(method, name), interfaces), "feeds")
                agreed = _agreed(inputs.get(fed, InputInterface()), output, key)
                if agreed:
                    inputs[fed] = inputs.get(fed, InputInterface()).model_copy(update=agreed)
                output = output.model_copy(update=agreed | {"feeds": fed})
            outputs[label(method, name)] = output
    return InterfaceSpec(inputs=inputs, outputs=outputs)


def _agreed(fed: InputInterface, output: OutputInterface, key: Key) -> dict[str, str]:
    if fed.mean or fed.std:
        raise Invalid(f'"{output.feeds}" is fed by an output, so it takes no pixels', "remove its mean and std", key)
    ours, theirs = (x.model_dump(include={"dtype", "layout"}, exclude_unset=True) for x in (output, fed))
    for setting in ours.keys() & theirs.keys():
        if ours[setting] != theirs[setting]:
            message = f'the output is {ours[setting]}, and the input "{output.feeds}" that it feeds {theirs[setting]}'
            raise Invalid(message, f"give only one of them a {setting}", key)
    return ours | theirs
