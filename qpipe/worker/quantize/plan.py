"""How each node is to be quantized."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch.fx import GraphModule, Node


@dataclass(frozen=True)
class Choice:
    scheme: str
    per_channel: bool


@dataclass(frozen=True)
class Plan:
    """How each node is to be quantized. A choice of None leaves it in float."""

    default: Choice
    others: list[Choice | None]
    choose: Callable[[Node], Choice | None]
    io: str

    def nodes(self, module: GraphModule, choice: Choice | None) -> Iterator[Node]:
        return (node for node in module.graph.nodes if self.choose(node) == choice)
