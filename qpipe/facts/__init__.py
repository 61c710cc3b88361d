"""Plain records of what the worker saw. Checks and reports read these, and never torch."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationInfo, model_validator

from qpipe.spec.interface_section import FORWARD as FORWARD
from qpipe.spec.interface_section import label


class Facts(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, ser_json_inf_nan="constants")


Lines = Mapping[str, Sequence[str | int]]
"""A file and a line, by `Origin.node`."""


class Origin(Facts):
    """The place in the user's model that an operator came from."""

    node: str
    """Names one call in the exported graph, which may become several operators."""
    op: str
    module: str = ""
    file: str | None = None
    line: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _located(cls, data: Any, info: ValidationInfo) -> Any:
        """Stored facts have no lines, so that they outlast an edit which only moves the code."""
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
    """One whose size varies. An output's is named by how it follows from the inputs'."""

    axis: int
    name: str
    min: int
    max: int


class Port(Facts):
    """An input or output. With a scale, it holds the codes of `(code - zero_point) * scale`."""

    name: str
    shape: list[int]
    dtype: str
    dim_order: list[int] | None = None
    scale: float | None = None
    zero_point: int | None = None
    layout: Literal["channels-last"] | None = None
    """Whether the model's axis 1 has been moved to the end. `shape` is the program's."""
    mean: list[float] | None = None
    std: list[float] | None = None
    """With these, its real values are pixels, of which the model gets `(x / 255 - mean) / std`."""
    method: str = FORWARD
    feeds: str | None = None
    """For an output: the label of the input that firmware copies it to."""
    varies: list[Axis] = []
    """For these, `shape` has the greatest size."""

    @property
    def label(self) -> str:
        """Its name, after that of any method but `forward`."""
        return label(self.method, self.name)

    @property
    def model_shape(self) -> list[int]:
        return [self.shape[0], self.shape[-1], *self.shape[1:-1]] if self.layout else self.shape

    def with_axis_moved(self, source: int, destination: int) -> Self:
        order = list(range(len(self.shape)))
        order.insert(destination % len(self.shape), order.pop(source))
        varies = [x.model_copy(update={"axis": order.index(x.axis)}) for x in self.varies]
        return self.model_copy(update={"shape": [self.shape[axis] for axis in order], "varies": varies})

    def bare(self) -> Self:
        """For values that are in the program's own form already."""
        return self.model_copy(update=dict.fromkeys(("scale", "zero_point", "layout", "mean", "std")))

    @property
    def limits(self) -> tuple[int, int]:
        """Its lowest and highest code. 16-bit ranges are symmetric."""
        return {"int8": (-128, 127), "uint8": (0, 255), "int16": (-32767, 32767)}.get(self.dtype, (-(2**31), 2**31 - 1))


def places(ports: Sequence[Port], method: str) -> list[int]:
    """Where a method's own are, among the inputs or the outputs of all."""
    return [index for index, port in enumerate(ports) if port.method == method]


def own(ports: Sequence[Port], method: str) -> list[Port]:
    return [port for port in ports if port.method == method]


class Decline(Facts):
    """One place that a fix looked at and left alone."""

    fix: str
    op: str
    origin: Origin | None = None
    why: str

    def __str__(self) -> str:
        return f"{self.fix} declined {self.op}" + (f" at {self.origin}" if self.origin else "") + f": {self.why}"


class Repair(Facts):
    """One place where a fix changed the graph."""

    fix: str
    node: str
    origin: Origin | None = None
    note: str | None = None
    """What the repair costs or approximates."""
