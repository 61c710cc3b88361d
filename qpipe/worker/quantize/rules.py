"""Matches the spec's `overrides` and `keep_on_cpu` rules against nodes."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Generic, TypeVar

from torch.fx import Node

from qpipe.errors import Key, UsageError, listing, suggest
from qpipe.facts import Origin
from qpipe.facts.operators import same_operator
from qpipe.spec.quantizer_section import Rule
from qpipe.worker.ir import origins, qdq

R = TypeVar("R", bound=Rule)


class Rules(Generic[R]):
    """Remembers which rules have matched, because the toolchain ignores one with a typo."""

    def __init__(self, rules: Sequence[R], modules: dict[str, str], key: Key) -> None:
        self.rules, self.modules, self.key = rules, modules, key
        self._used: set[int] = set()
        self._found: dict[tuple[Origin | None, str], list[int]] = {}
        self._operators: set[str] = set()
        self._calls: set[str] = set()

    def last_match(self, node: Node, among: Callable[[R], object] = lambda _: True) -> R | None:
        if not self.rules or node.op != "call_function" or qdq.is_conversion(node):
            return None
        picked = (self.rules[index] for index in reversed(self._matching(node)))
        return next(filter(among, picked), None)

    def _matching(self, node: Node) -> list[int]:
        call = origins.of(node), origins.op_name(node)
        if call not in self._found:
            self._found[call] = list(self._find(*call))
            self._used.update(self._found[call])
        return self._found[call]

    def _find(self, origin: Origin | None, operator: str) -> Iterator[int]:
        parts = origin.module.split(".") if origin and origin.module else []
        enclosing = [".".join(parts[:depth]) for depth in range(len(parts) + 1)]
        operators, types = {operator, *([origin.op] if origin else [])}, set(map(self.modules.get, enclosing))
        self._operators |= operators
        self._calls.update([origin.node] if origin else [])
        # With the dot, "block.*" also takes what block's own forward does.
        names = [name + end for name in enclosing for end in ("", ".")]
        for index, rule in enumerate(self.rules):
            if (
                (rule.call is None or (origin and origin.node == rule.call))
                and (rule.module is None or any(fnmatchcase(name, rule.module) for name in names))
                and (rule.type is None or rule.type.rpartition(".")[2] in types)
                and (rule.op is None or any(same_operator(rule.op, operator) for operator in operators))
            ):
                yield index

    def see(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self.last_match(node)

    def require_matches(self, *, spare_operators: bool = False) -> None:
        """Refuses an unused rule. `spare_operators` leaves for later those that may name an edge graph's operator."""
        for index, rule in enumerate(self.rules):
            if index in self._used or (spare_operators and rule.op):
                continue
            raise UsageError(
                f"the rule {_text(rule)} matches nothing in the model", hint=self._hint(rule), key=(*self.key, index)
            )

    def _hint(self, rule: R) -> str | None:
        if rule.op and not any(same_operator(rule.op, operator) for operator in self._operators):
            return suggest(rule.op, sorted(self._operators))
        if rule.call is not None:
            return suggest(rule.call, sorted(self._calls))
        if rule.module is not None:
            return suggest(rule.module, filter(None, self.modules))
        return suggest(rule.type, sorted(set(self.modules.values())))

    def require_among(self, nodes: Iterable[Node], these: Callable[[R], object], what: str) -> None:
        """Refuses any of `these` rules that matches none of the nodes for which it means something."""
        matched = {index for node in nodes for index in self._matching(node)}
        for index, rule in enumerate(self.rules):
            if these(rule) and index not in matched:
                hint = None if index in self._used else self._hint(rule)
                raise UsageError(f"the rule {_text(rule)} matches no {what}", hint=hint, key=(*self.key, index))

    def require_honoured(self, nodes: Iterable[Node], quantized: Container[Node], these: Callable[[R], object]) -> None:
        """A rule that asks for codes has to get them at one of its nodes at least."""
        decided: dict[int, list[Node]] = {}
        for node in filter(self.last_match, nodes):
            decided.setdefault(self._matching(node)[-1], []).append(node)
        for index, own in decided.items():
            if these(rule := self.rules[index]) and not any(node in quantized for node in own):
                operators = listing(dict.fromkeys(map(origins.op_name, own)))
                message = (
                    f"the rule {_text(rule)} cannot be honoured: the target does not quantize {operators} that way"
                )
                raise UsageError(message, hint="remove the rule", key=(*self.key, index))


def _text(rule: Rule) -> str:
    given = {key: value for key in Rule.model_fields if (value := getattr(rule, key)) is not None}
    return "{" + ", ".join(f"{key}: {value}" for key, value in given.items()) + "}"
