"""The interface of a fix. The built-in ones are in `worker/passes`; a user's own subclass `Fix` in the same way."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from qpipe.targets import Capabilities

if TYPE_CHECKING:
    from torch import Tensor
    from torch.fx import GraphModule, Node

    from qpipe.facts.precision import Choice

__all__ = ["Context", "Declined", "Fix", "Kind", "Point", "Repaired"]

Kind = Literal["repair", "lowering", "refinement", "optimization"]
"""Without a repair the program is wrong, and without a lowering it falls back to float. A refinement only gains
precision, and an optimization only saves."""

Point = Literal["float", "prepared", "converted", "final", "edge", "partitioned", "tosa"]
"""In the order of a build: the exported float graph; the graph with its observers, before calibration; the graph with
Q and DQ; the graph that goes to lowering, quantized or not; the edge graph after the backend's own rewrites; that graph
with the partitioner's tags; and, for Arm delegates, each partition once its convolutions are TOSA operators."""


@dataclass(frozen=True)
class Context:
    """What a fix may know besides the graph."""

    traits: frozenset[str]
    """The words of `Fix.targets` that hold for this build."""
    annotated: frozenset[Any]
    """The ATen operators that the target's quantizer knows."""
    samples: "Callable[[], Iterator[tuple[Tensor, ...]]]"
    """The calibration samples, up to the `converted` point."""
    stays_float: "Callable[[Node], bool]"
    """Whether the spec keeps a node out of quantization."""
    weights: "Mapping[str, Tensor]" = field(default_factory=dict)
    """From the `edge` point on, constants are placeholders. These are their values, by node name."""
    state: frozenset[str] = frozenset()
    """Likewise, the names of the placeholders that are mutable buffers."""
    target: Capabilities = field(default_factory=Capabilities)
    choice: "Callable[[Node], Choice | None]" = lambda _: None
    """The `scheme` and `per_channel` that the spec gives a node, up to the `final` point. None for float."""
    weight_bits: "Callable[[Node], int | None]" = lambda _: None
    """Likewise, the bits for its weights."""


@dataclass(frozen=True)
class Repaired:
    """A changed node, with what the change costs or approximates."""

    node: "Node"
    note: str


@dataclass(frozen=True)
class Declined:
    """A node that a fix would have changed, and why it did not. `-v` shows these."""

    node: "Node"
    why: str


class Fix(ABC):
    """A rewrite of the graph at one point of the build.

    Any further attribute with a type and a default is an option, which a spec sets under `fixes.options`.
    """

    name: ClassVar[str]
    kind: ClassVar[Kind] = "repair"
    point: ClassVar[Point] = "float"
    targets: ClassVar[tuple[str, ...]] = ()
    """Families, `u55` (the U55 and U65), `u85` or instruction sets. Empty for all."""
    satisfies: ClassVar[str | None] = None
    """The check that would fire without it."""
    exact: ClassVar[bool] = True
    """Whether it keeps the float function. `export-mismatch` holds it to that."""
    float_builds: ClassVar[bool] = False
    """Whether a build without a quantizer needs it too."""
    essential: ClassVar[bool] = False
    """Whether it is part of the target's own flow, which `fixes: none` leaves on."""
    searched: ClassVar[bool] = False
    """Whether it helps only some models, so that `auto` leaves it for a `goal` to try. From the point `edge` on."""
    after: ClassVar[tuple[str, ...]] = ()
    """For a plugin's fix: the fixes that must run first."""

    @abstractmethod
    def apply(self, module: "GraphModule", context: Context) -> "Iterable[Node | Repaired | Declined]":
        """Rewrite the graph in place. Yield each node before changing it, or leave qpipe to see what changed."""
