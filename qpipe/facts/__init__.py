"""Records what the worker saw as plain data. Checks and reports read these facts, and never import torch."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationInfo, model_validator

from qpipe.spec.interface_section import FORWARD as FORWARD
from qpipe.spec.interface_section import label


class Facts(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, ser_json_inf_nan="constants")


Lines = Mapping[str, Sequence[str | int]]
"""This maps each `Origin.node` to a file and a line."""


class Origin(Facts):
    """Locates an operator in the user's model."""

    node: str
    """This names one call in the exported graph, which may become several operators."""
    op: str
    module: str = ""
    file: str | None = None
    line: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _located(cls, data: Any, info: ValidationInfo) -> Any:
        """Adds the file and line. Stored facts have neither, so that they survive an edit that only moves code."""
        if isinstance(data, dict) and info.context and (place := info.context.get(data.get("node"))):
            return data | {"file": place[0] or None, "line": place[1] or None}
        return data

    @property
    def method(self) -> str:
        return self.node.rpartition(".")[0] or FORWARD

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.file else self.op
        return f'{place}, in module "{self.module}"' if self.module else place


class Axis(Facts):
    """Describes an axis whose size varies. An output's axis is named by how its size follows from the inputs'."""

    axis: int
    name: str
    min: int
    max: int


class Port(Facts):
    """Describes an input or output. With a scale, it holds codes that stand for `(code - zero_point) * scale`."""

    name: str
    shape: list[int]
    dtype: str
    dim_order: list[int] | None = None
    scale: float | None = None
    zero_point: int | None = None
    layout: Literal["channels-last"] | None = None
    """This is set if the model's axis 1 has been moved to the end. `shape` is the program's."""
    mean: list[float] | None = None
    std: list[float] | None = None
    """With `mean` and `std`, the real values are pixels, and the model gets `(x / 255 - mean) / std`."""
    method: str = FORWARD
    feeds: str | None = None
    """Firmware copies this output to the input with this label."""
    varies: list[Axis] = []
    """`shape` has the greatest size of each of these axes."""

    @property
    def label(self) -> str:
        """Returns the name, prefixed with the method's unless that is `forward`."""
        return label(self.method, self.name)

    def with_axis_moved(self, source: int, destination: int) -> Self:
        order = list(range(len(self.shape)))
        order.insert(destination % len(self.shape), order.pop(source))
        varies = [x.model_copy(update={"axis": order.index(x.axis)}) for x in self.varies]
        return self.model_copy(update={"shape": [self.shape[axis] for axis in order], "varies": varies})

    @property
    def limits(self) -> tuple[int, int]:
        """Returns the lowest and the highest code. 16-bit ranges are symmetric."""
        return {"int8": (-128, 127), "uint8": (0, 255), "int16": (-32767, 32767)}.get(self.dtype, (-(2**31), 2**31 - 1))


def places(ports: Sequence[Port], method: str) -> list[int]:
    """Returns the indices of one method's ports among those of all methods."""
    return [index for index, port in enumerate(ports) if port.method == method]


def own(ports: Sequence[Port], method: str) -> list[Port]:
    return [port for port in ports if port.method == method]


class Decline(Facts):
    """Records a place that a fix looked at and left alone."""

    fix: str
    op: str
    origin: Origin | None = None
    why: str

    def __str__(self) -> str:
        return f"{self.fix} declined {self.op}" + (f" at {self.origin}" if self.origin else "") + f": {self.why}"


class Repair(Facts):
    """Records a place where a fix changed the graph."""

    fix: str
    node: str
    origin: Origin | None = None
    note: str | None = None
    """This says what the repair costs or approximates."""
