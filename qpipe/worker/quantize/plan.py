"""How each node is to be quantized."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch.fx import GraphModule, Node

from qpipe.spec.quantizer_section import Override, QuantizerSpec, Rule
from qpipe.worker.quantize.rules import Rules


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


def from_spec(settings: QuantizerSpec, overrides: Rules[Override], kept: Rules[Rule]) -> Plan:
    default = Choice(settings.scheme, settings.per_channel)

    def choice(rule: Override) -> Choice | None:
        per_channel = default.per_channel if rule.per_channel is None else rule.per_channel
        return None if rule.scheme == "float" else Choice(rule.scheme or default.scheme, per_channel)

    def choose(node: Node) -> Choice | None:
        rule = overrides.last_match(node)
        return None if kept.last_match(node) else choice(rule) if rule else default

    others = dict.fromkeys(map(choice, settings.overrides))
    if kept.rules:
        others[None] = None
    return Plan(default, [other for other in others if other != default], choose, settings.io)
