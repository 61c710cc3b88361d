"""Models the inputs of a method, as a spec declares them."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from qpipe import limits
from qpipe.errors import Invalid, Key, UsageError
from qpipe.spec.fields import Lower, Section
from qpipe.targets import Target

FIXED_SIZES_HINT = "give fixed sizes, with an entry under `methods` for each further one; xnnpack lets them vary"


class VaryingSize(Section):
    """Bounds the size of an axis that may differ from call to call."""

    name: Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
    """Axes with the same name always have the same size, across all inputs of a method."""
    min: PositiveInt = 1
    """The size is never below this."""
    max: PositiveInt
    """The size is never above this, and memory is planned for it."""

    @model_validator(mode="after")
    def _varies(self) -> Self:
        if self.min >= self.max:
            raise Invalid(f"{self.name} goes from {self.min} to {self.max}", "write a fixed size as a plain number")
        return self


def _size(size: Any) -> Any:
    if isinstance(size, dict):
        return VaryingSize.model_validate(size)
    if size is None or size == -1 or isinstance(size, list) or (isinstance(size, str) and not size.isdecimal()):
        hint = "give a fixed size, or write it like {name: tokens, min: 1, max: 128}"
        raise Invalid("dynamic shapes need bounds, since memory is planned ahead of time", hint)
    return size


class InputSpec(Section):
    """Declares one input of the model."""

    name: str | None = None
    """The name defaults to that of `forward`'s parameter. An input named like a parameter is passed to that
    parameter."""
    shape: list[Annotated[PositiveInt | VaryingSize, BeforeValidator(_size)]] = []
    """The shape includes the batch axis. On xnnpack and portable, any size may vary, if written as `{name, min,
    max}`."""
    dtype: Annotated[Literal["float32", "int64", "int32", "int16", "int8", "uint8", "bool"], Lower] = "float32"
    """The model takes this type, before any quantization."""

    value: bool | int | float | list[Any] | None = None
    """An input of an .onnx or .tflite file is fixed to this number or list, and the program does not have it."""

    @model_validator(mode="after")
    def _has_a_size(self) -> Self:
        if "shape" not in self.model_fields_set and self.value is None:
            raise Invalid('"shape" is missing', "write it like [1, 3, 96, 96]")
        return self

    @property
    def greatest(self) -> list[int]:
        return [size.max if isinstance(size, VaryingSize) else size for size in self.shape]

    @property
    def varying(self) -> dict[int, VaryingSize]:
        return {axis: size for axis, size in enumerate(self.shape) if isinstance(size, VaryingSize)}


def require_possible(inputs: list[InputSpec], key: Key, target: Target) -> None:
    """Refuses a method's inputs if they pass the limits, share a name, or vary in a way that cannot be built."""
    try:
        limits.require_tensors((declared.greatest for declared in inputs), "the inputs")
    except UsageError as error:
        raise Invalid(error.message, error.hint, key) from None
    names, sizes = [declared.name for declared in inputs], dict[str, VaryingSize]()
    for index, declared in enumerate(inputs):
        if declared.name and declared.name in names[:index]:
            raise Invalid(f'two inputs are named "{declared.name}"', "give each its own name", (*key, index, "name"))
        for axis, size in declared.varying.items():
            place = (*key, index, "shape", axis)
            if not target.sizes_may_vary:
                raise Invalid(f"{size.name} varies, and {target.name} has fixed sizes", FIXED_SIZES_HINT, place)
            if (first := sizes.setdefault(size.name, size)) != size:
                hint = "give both the same bounds, or different names"
                raise Invalid(f"{size.name} goes from {first.min} to {first.max} on another axis", hint, place)
