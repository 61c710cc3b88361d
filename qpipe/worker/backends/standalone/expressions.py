"""Describes what one kernel computes for each element of its result."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from qpipe.worker.backends.standalone.views import View
from qpipe.worker.backends.tosa.graph import Operator


@dataclass(frozen=True, eq=False)
class Elementwise:
    """Applies an operator to the elements that its operands have at one position."""

    op: str
    dtype: str
    operands: tuple["Expression", ...]
    tensor: str
    """It computes this tensor of the graph, or a part of it."""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    table: View | None = None


@dataclass(frozen=True, eq=False)
class Anchor:
    """Computes an element with loops of its own, as a convolution does. A kernel has at most one."""

    operator: Operator
    dtype: str
    operands: tuple[View, ...] = ()
    """It indexes these itself, so they are dense."""
    term: "Expression | None" = None
    """A reduction folds this along a last axis, which the result does not have."""

    @property
    def op(self) -> str:
        return self.operator.op

    @property
    def tensor(self) -> str:
        return self.operator.output


Expression = View | Elementwise | Anchor


def nodes(root: Expression) -> list[Expression]:
    """Lists each part of an expression once, after its operands. An anchor's term is not entered."""
    found: dict[Expression, None] = {}

    def visit(node: Expression) -> None:
        if node not in found:
            for operand in node.operands if isinstance(node, Elementwise) else ():
                visit(operand)
            found[node] = None

    visit(root)
    return list(found)


def anchor_of(root: Expression) -> Anchor | None:
    return next((node for node in nodes(root) if isinstance(node, Anchor)), None)


def operations(root: Expression) -> Iterator[Elementwise | Anchor]:
    """Yields all that an expression computes, in order."""
    for node in nodes(root):
        if isinstance(node, Anchor) and node.term:
            yield from operations(node.term)
        if not isinstance(node, View):
            yield node


def loads(root: Expression) -> Iterator[View]:
    """Yields the views that the kernel's loops walk."""
    for node in nodes(root):
        if isinstance(node, View):
            yield node
        elif isinstance(node, Anchor) and node.term:
            yield from loads(node.term)


def lookups(root: Expression) -> Iterator[View]:
    """Yields the views that are indexed in some other way."""
    for node in operations(root):
        yield from node.operands if isinstance(node, Anchor) else filter(None, [node.table])


def viewed(root: Expression, change: Callable[[View], View | None]) -> Expression | None:
    """Moves an expression's elements, by moving those of each load. It gives None if one of them cannot be."""
    changed: dict[Expression, Expression] = {}
    for node in nodes(root):
        if isinstance(node, Elementwise):
            changed[node] = replace(node, operands=tuple(changed[x] for x in node.operands))
        elif isinstance(node, View) and (view := change(node)):
            changed[node] = view
        else:
            return None
    return changed[root]
