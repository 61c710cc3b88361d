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
"""A user's pass can run at these points of a build, which docs/fixes.md describes."""


@dataclass(frozen=True)
class Context:
    """Holds what a fix may know besides the graph."""

    traits: frozenset[str]
    """These words of `Pass.targets` apply to this build."""
    annotated: frozenset[Any] = frozenset()
    """The target's quantizer knows these ATen operators."""
    samples: "Callable[[], Iterator[tuple[Tensor, ...]]]" = lambda: iter(())
    """This gives the calibration samples, up to the `converted` point."""
    stays_float: "Callable[[Node], bool]" = lambda _: False
    """This tells whether the spec keeps a node out of quantization."""
    weights: "Mapping[str, Tensor]" = field(default_factory=dict)
    """From the `edge` point on, constants are placeholders. These are their values, by node name."""
    state: frozenset[str] = frozenset()
    """These placeholders are mutable buffers."""
    target: Capabilities = field(default_factory=Capabilities)
    choice: "Callable[[Node], Choice | None]" = lambda _: None
    """This gives a node's `scheme` and `per_channel`, or None for float, up to the `final` point."""
    weight_bits: "Callable[[Node], int | None]" = lambda _: None
    """This gives the bits for a node's weights, up to the `final` point."""
    rounds_twice: bool = False
    """The model is a quantized .tflite file, whose kernels round so. This is known up to the `final` point."""


@dataclass(frozen=True)
class Repaired:
    """Reports a changed node, with what the change costs or approximates."""

    node: "Node | str"
    """This is a node of a PyTorch graph, or the name of a place in a graph of another type."""
    note: str


@dataclass(frozen=True)
class Declined:
    """Reports a node that a fix would have changed, and why it did not. `-v` shows these."""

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
