"""Spells an integer expression with MVE's intrinsics, on four 32-bit lanes."""

from collections.abc import Callable

from qpipe.worker.backends.standalone import expressions
from qpipe.worker.backends.standalone.expressions import Elementwise, Expression
from qpipe.worker.backends.standalone.kernels.writer import KernelWriter
from qpipe.worker.backends.standalone.views import View

LANES = 4
_WIDTHS = {"int8": "b", "int16": "h", "int32": "w"}
_OF_VECTORS = {
    "ABS": "vabsq_s32({0})",
    "ADD": "vaddq_s32({0}, {1})",
    "MAXIMUM": "vmaxq_s32({0}, {1})",
    "MINIMUM": "vminq_s32({0}, {1})",
    "MUL": "vmulq_s32({0}, {1})",
    "SUB": "vsubq_s32({0}, {1})",
}
_OF_ONE_VECTOR = {
    "CAST": "{0}",
    "HIGH_WORD": "vmulhq_s32({0}, vdupq_n_s32({1}))",
    "MULTIPLY_ADD": "vmulq_n_s32({0}, {1})",
    "OFFSET": "vaddq_n_s32({0}, {1})",
    "ROUNDED_HIGH_WORD": "vrmulhq_s32({0}, vdupq_n_s32({1}))",
    "SATURATE": "clamp_lanes({0}, {low}, {high})",
    "SHIFT_RIGHT": "vshlq_r_s32({0}, -{1})",
    "SIGNED_HIGH_WORD": "vaddq_s32(vrmulhq_s32({0}, vdupq_n_s32({1})), vshrq_n_s32({0}, 31))",
    "TABLE": "{lookup}_lanes({table}, {0})",
}
"""The other operands of these are numbers. A third one is added."""


def can_spell(root: Expression) -> bool:
    return all(
        node.dtype in _WIDTHS and (isinstance(node, View) or _has_formula(node)) for node in expressions.nodes(root)
    )


def _has_formula(node: Expression) -> bool:
    if not isinstance(node, Elementwise):
        return False
    if node.op == "MUL":
        return isinstance(shift := node.operands[2], View) and shift.scalar == 0
    if node.op == "CAST":  # a lane would not wrap
        return node.dtype == "int32" or node.attributes.get("is_exact", False)
    return node.op in _OF_ONE_VECTOR or (node.op in _OF_VECTORS and node.dtype == "int32")


class VectorLoop:
    """`element` spells a view's first lane, and `is_dense` tells whether the next lanes follow it or repeat it."""

    def __init__(self, writer: KernelWriter, element: Callable[[View], str], is_dense: Callable[[View], bool]) -> None:
        self._writer, self._element, self._is_dense = writer, element, is_dense
        self._lines: list[str] = []
        self._pointers: dict[str, str] = {}
        self._spelled: dict[Expression, str] = {}

    def storing(self, root: Expression, result: str, count: str) -> list[str]:
        """Spells the loop over all whole vectors among `count` elements."""
        store = f"vstr{_WIDTHS[root.dtype]}q_s32({self._walking(f'{root.dtype}_t', result)}, {self._vector(root)});"
        steps = "".join(f", {pointer} += {LANES}" for pointer in self._pointers)
        loop = f"for (int32_t left = {count} / {LANES}; left > 0; --left{steps}) {{"
        return [*self._pointers.values(), loop, *self._lines, store, "}"]

    def _walking(self, c_type: str, element: str) -> str:
        """With an index instead, GCC would compute each address by itself."""
        name = self._writer.name("next")
        self._pointers[name] = f"{c_type}* {name} = &{element};"
        return name

    def _vector(self, node: Expression) -> str:
        if isinstance(node, Elementwise) and node.op == "CAST":
            return self._vector(node.operands[0])
        if node not in self._spelled:
            text = self._load(node) if isinstance(node, View) else self._operator(node)
            self._spelled[node] = self._writer.name("lanes")
            self._lines.append(f"const int32x4_t {self._spelled[node]} = {text};")
        return self._spelled[node]

    def _load(self, view: View) -> str:
        element = self._element(view)
        if not self._is_dense(view):
            return f"vdupq_n_s32({element})"
        return f"vldr{_WIDTHS[view.dtype]}q_s32({self._walking(f'const {view.dtype}_t', element)})"

    def _operator(self, node: Expression) -> str:
        assert isinstance(node, Elementwise)
        if node.op in _OF_VECTORS:
            return _OF_VECTORS[node.op].format(*map(self._vector, node.operands[:2]))
        value, *numbers = node.operands
        operands = self._vector(value), *(self._element(x) for x in numbers if isinstance(x, View))
        if numbers and isinstance(addend := numbers[-1], Elementwise):
            return f"vmlaq_n_s32({self._vector(addend)}, {', '.join(operands)})"
        table = {"table": self._writer.pointer("table", node.table)} if node.table else {}
        lookup = "look_up" if value.dtype == "int8" else "interpolate"
        text = _OF_ONE_VECTOR[node.op].format(*operands, **node.attributes, **table, lookup=lookup)
        return f"vaddq_n_s32({text}, {operands[2]})" if len(operands) > 2 else text
