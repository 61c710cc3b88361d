"""Models the spec's `quantizer:` section, and the rules that pick parts of a model."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from qpipe.errors import Invalid, Key
from qpipe.spec.fields import Lower, Section
from qpipe.targets import Target

Scheme = Literal["a8w8", "a16w8", "a8w4", "dynamic"]
Recover = Literal["auto", "on", "off"]
WeightBits = Annotated[int, Field(ge=2, le=8)]


def _switch(value: Any) -> Any:
    return {True: "on", False: "off"}[value] if isinstance(value, bool) else value


def _bits_of(scheme: str) -> int:
    return 4 if scheme == "a8w4" else 8


class Rule(Section):
    """Picks the operators that match all of its keys."""

    module: str | None = None
    """This glob is matched against module names. It also matches everything inside such a module."""
    type: str | None = None
    """The rule matches everything inside a module of this class, such as `Conv2d`."""
    op: str | None = None
    """The rule matches this operator, as the model or the edge graph names it."""
    call: str | None = None
    """The rule matches one call by its name in the exported graph, such as `add_2`. `qpipe trace --json` lists the
    names."""

    @model_validator(mode="after")
    def _selects(self) -> Self:
        if self.module is None and self.type is None and self.op is None and self.call is None:
            raise Invalid("a rule needs a module, a type, an op or a call", 'for example, {module: "head"}')
        return self


class Override(Rule):
    """Gives part of the model other settings than the quantizer's."""

    scheme: Annotated[Literal[Scheme, "float"], Lower] | None = None
    """The matching operators get this scheme instead of the quantizer's."""
    per_channel: bool | None = None
    """The matching operators get this setting instead of the quantizer's."""
    weight_bits: WeightBits | None = None
    """The matching weights get this many bits. It defaults to the bits of this rule's `scheme`, or else to the
    quantizer's. By itself it changes nothing else."""

    @property
    def bits(self) -> int | None:
        """Gives the bit width of the weights, if the rule sets one."""
        return self.weight_bits or (_bits_of(self.scheme) if self.scheme else None)

    @property
    def sets_only_bits(self) -> bool:
        return bool(self.weight_bits) and self.scheme is None and self.per_channel is None


class QuantizerSpec(Section):
    """Configures post-training quantization."""

    scheme: Annotated[Literal[Scheme, "auto"], Lower] = "a8w8"
    """The scheme sets the bits of activations and of weights. If none is named, the build starts from `a8w8`, and gives
    16 bits to the tensors for which the checks need them. `auto` also chooses the bits of each layer's weights, for the
    goal and the budget. `dynamic` has 8-bit weights in linear layers and embeddings, and quantizes a layer's input as
    the program runs."""
    weight_bits: WeightBits | None = None
    """Weights get this many bits instead of the scheme's."""
    recover: Annotated[Recover, Lower, BeforeValidator(_switch)] | None = None
    """Recovery fits the weights to the calibration samples as they are rounded. `auto` does it below 8 bits, for
    `per_channel: false`, and where it measures better. That is the default, unless the spec turns the fixes off."""
    per_channel: bool = True
    """Each output channel gets a weight scale of its own, where the target's kernel takes one."""
    observer: Annotated[Literal["histogram", "minmax", "percentile"], Lower] = "histogram"
    """The observer chooses the range of each activation. `percentile` keeps the middle 99.98% of the values."""
    io: Annotated[Literal["float", "int8", "uint8", "int16"], Lower] = "float"
    """The program's inputs and outputs have this type, unless `interface` gives them another."""
    overrides: list[Override] = []
    """These rules give parts of the model other settings. The last one that matches wins."""

    @property
    def bits(self) -> int:
        """Gives the bit width of the weights that no override picks."""
        return self.weight_bits or _bits_of(self.scheme)

    @property
    def all_bits(self) -> set[int]:
        return {self.bits, *(rule.bits for rule in self.overrides if rule.bits)}

    @property
    def is_per_tensor(self) -> bool:
        """Tells whether any part of the model is to have one scale for a whole weight."""
        return not self.per_channel or any(rule.per_channel is False for rule in self.overrides)

    def require_weights_of(self, target: Target) -> None:
        """Refuses weight settings that the scheme or the target does not support."""
        places: dict[Key, QuantizerSpec | Override] = {("quantizer",): self}
        for key, given in (places | {("quantizer", "overrides", at): x for at, x in enumerate(self.overrides)}).items():
            scheme, bits = given.scheme or self.scheme, given.weight_bits
            if scheme == "dynamic" and bits not in (None, 4, 8):
                raise Invalid(f"dynamic has no {bits}-bit weights", "choose 4 or 8", (*key, "weight_bits"))
            if scheme == "dynamic" and (self if given.per_channel is None else given).per_channel is False:
                raise Invalid("dynamic has a scale for each channel", "remove per_channel", (*key, "per_channel"))
            if scheme != "dynamic" and bits not in (None, 8) and not target.has_narrow_weights:
                message = f"{target.name} stores every weight in 8 bits, so fewer would save nothing"
                hint = "remove weight_bits" + (", or use scheme: dynamic" if "dynamic" in target.schemes else "")
                raise Invalid(message, hint, (*key, "weight_bits"))

    def for_calibration(self) -> Self:
        """Drops the settings that affect only weights. Other rules keep their indices, by which errors are located."""
        rules = list(self.overrides)
        while rules and rules[-1].sets_only_bits:
            rules.pop()
        return self.model_copy(update={"weight_bits": None, "recover": None, "overrides": rules})
