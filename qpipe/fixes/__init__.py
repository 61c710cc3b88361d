"""Defines what a pass is. Specs and reports call a pass a fix, and a user's own passes subclass `Fix`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypeVar

from qpipe.targets import Capabilities
from qpipe.targets.base import Feature

if TYPE_CHECKING:
    from torch import Tensor
    from torch.fx import GraphModule, Node

    from qpipe.facts.precision import Choice

__all__ = ["Context", "Declined", "Fix", "Kind", "Pass", "Point", "Repaired"]

Graph = TypeVar("Graph")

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
    annotated: frozenset[Any] = frozenset()
    """The ATen operators that the target's quantizer knows."""
    samples: "Callable[[], Iterator[tuple[Tensor, ...]]]" = lambda: iter(())
    """The calibration samples, up to the `converted` point."""
    stays_float: "Callable[[Node], bool]" = lambda _: False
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

    node: "Node | str"
    """A node of a PyTorch graph, or the name of a place in a graph of another type."""
    note: str


@dataclass(frozen=True)
class Declined:
    """A node that a fix would have changed, and why it did not. `-v` shows these."""

    node: "Node"
    why: str


class Pass(ABC, Generic[Graph]):
    """Rewrites one type of graph at one point of the build.

    Any further attribute with a type and a default is an option, which a spec sets under `fixes.options`.
    """

    name: ClassVar[str]
    kind: ClassVar[Kind] = "repair"
    point: ClassVar[str]
    targets: ClassVar[tuple[str, ...]] = ()
    """It runs for any of these families, their traits or their instruction sets, and for all if there are none."""
    requires: ClassVar[tuple[Feature, ...]] = ()
    """It runs only for targets that have all of these features."""
    satisfies: ClassVar[str | None] = None
    """This check would fire without it."""
    exact: ClassVar[bool] = True
    """It keeps the float function, which `export-mismatch` checks."""
    float_builds: ClassVar[bool] = False
    """A build without a quantizer needs it too."""
    essential: ClassVar[bool] = False
    """It is part of the target's own flow, which `fixes: none` leaves on."""
    searched: ClassVar[bool] = False
    """It helps only some models, so `auto` leaves it for a `goal` to try. This applies from the point `edge` on."""
    takes_ram: ClassVar[bool] = False
    """It spends RAM to save time, so a `goal` that is short of RAM tries doing without it."""
    after: ClassVar[tuple[str, ...]] = ()
    """These passes have to run before it."""
    before: ClassVar[tuple[str, ...]] = ()
    """These passes have to run after it."""

    @abstractmethod
    def apply(self, graph: Graph, context: Context, /) -> "Iterable[Node | str | Repaired | Declined]":
        """Rewrites the graph in place. It yields each node before changing it, or leaves qpipe to see what changed."""


class Fix(Pass["GraphModule"]):
    """Rewrites a PyTorch graph."""

    point: ClassVar[str] = "float"

    @abstractmethod
    def apply(self, module: "GraphModule", context: Context, /) -> "Iterable[Node | Repaired | Declined]": ...
