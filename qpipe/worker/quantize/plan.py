"""Turns the spec's rules into a choice for each node."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch.fx import GraphModule, Node

from qpipe.facts.precision import Choice
from qpipe.spec.quantizer_section import Override, QuantizerSpec, Rule
from qpipe.worker.ir import floats
from qpipe.worker.quantize.rules import Rules


@dataclass(frozen=True)
class Plan:
    """Says how each node is to be quantized. A choice of None leaves it in float."""

    default: Choice
    others: list[Choice | None]
    choose: Callable[[Node], Choice | None]
    io: str
    weight_bits: Callable[[Node], int | None] = lambda _: None
    """This is applied after calibration, so a quantizer need not heed it."""

    def nodes(self, module: GraphModule, choice: Choice | None) -> Iterator[Node]:
        return (node for node in module.graph.nodes if self.choose(node) == choice)


def from_spec(settings: QuantizerSpec, overrides: Rules[Override], kept: Rules[Rule]) -> Plan:
    default = Choice(settings.scheme, settings.per_channel)

    def choice(rule: Override) -> Choice | None:
        per_channel = default.per_channel if rule.per_channel is None else rule.per_channel
        return None if rule.scheme == "float" else Choice(rule.scheme or default.scheme, per_channel)

    def choose(node: Node) -> Choice | None:
        rule = overrides.last_match(node, lambda x: not x.sets_only_bits)
        return None if kept.last_match(node) or floats.is_kept(node) else choice(rule) if rule else default

    def weight_bits(node: Node) -> int | None:
        rule = overrides.last_match(node, lambda x: x.bits)
        return rule.bits if rule else settings.bits

    others = dict.fromkeys(choice(rule) for rule in settings.overrides if not rule.sets_only_bits)
    if kept.rules:
        others[None] = None
    return Plan(default, [other for other in others if other != default], choose, settings.io, weight_bits)
