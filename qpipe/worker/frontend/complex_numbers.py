"""Rewrites each complex tensor of a graph as two real ones, since no quantizer and no target has complex numbers."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from qpipe.errors import StageError
from qpipe.worker.frontend import fourier
from qpipe.worker.frontend.fourier import Complex
from qpipe.worker.ir import graphs, origins, state
from qpipe.worker.ir.rewrite import Builder

_LINEAR = ("add", "sub", "rsub", "neg", "sum", "mean", "where", "resolve_conj", "resolve_neg")
_BILINEAR = ("mul", "matmul", "mm", "bmm", "einsum")
_HINT = "take the spectrum apart before that, with .real and .imag or torch.view_as_real"


def make_real(module: GraphModule) -> None:
    if any(map(graphs.mutates, _with_complex_values(module))):
        state.functionalize(module)
    nodes, parts = _with_complex_values(module), dict[Node, Complex]()
    for node in nodes:
        result = _rewritten(node, Builder(node), parts)
        if isinstance(result, Complex):
            parts[node] = result
        elif result:
            node.replace_all_uses_with(result)
            if graphs.is_call(node, "abs"):
                _spare_root(result)
    for node in reversed(nodes):
        module.graph.erase_node(node)
    for name in {str(node.target) for node in nodes if node.op == "get_attr"}:
        owner, _, attribute = name.rpartition(".")
        delattr(module.get_submodule(owner), attribute)
    if nodes:
        module.graph.eliminate_dead_code()


def _spare_root(magnitude: Node) -> None:
    for user in list(magnitude.users):
        if graphs.is_call(user, "square") or (graphs.is_call(user, "pow") and user.args == (magnitude, 2)):
            user.replace_all_uses_with(graphs.source(magnitude))


def _is_complex(node: Node) -> bool:
    return any(isinstance(x, Tensor) and x.is_complex() for x in pytree.tree_leaves(graphs.value(node)))


def _with_complex_values(module: GraphModule) -> list[Node]:
    return [node for node in module.graph.nodes if any(map(_is_complex, (node, *node.all_input_nodes)))]


def _rewritten(node: Node, build: Builder, parts: dict[Node, Complex]) -> Complex | Node | None:
    if node.op == "get_attr" and node.target not in graphs.written_buffers(build.module):
        stored = graphs.attribute(build.module, node)
        return Complex(stored.real, stored.imag).each(build.constant)
    if node.op != "call_function":
        raise StageError("a program has no complex inputs, outputs or state", hint=_HINT)
    if node.target is operator.getitem:
        return parts[graphs.source(node)].each(lambda pieces: pieces[node.args[1]])  # type: ignore[index]
    if graphs.is_call(node, "assert_tensor_metadata"):
        return None
    if not (rule := _rule(node)):
        message = f"{origins.op_name(node)} is not supported on complex numbers"
        raise StageError(message, hint=_HINT, call=origins.call_of(node))
    given = pytree.tree_map_only(Node, lambda x: parts.get(x, x), list(graphs.arguments(node).values()))
    result: Complex | Node = build.traced(rule, *given)
    return result


def _rule(node: Node) -> Callable[..., Any] | None:
    """Gives a function of all the call's arguments, in the order of its schema."""
    name, names = origins.op_name(node), list(graphs.arguments(node))

    def call(*arguments: Any) -> Any:
        return graphs.call_by_name(node, dict(zip(names, arguments, strict=True)))

    if name == "stft":
        return lambda *arguments: fourier.stft(**dict(zip(names, arguments, strict=True)))
    if name == "pow":
        return (lambda z, _: _product(z, z)) if node.args[1] == 2 else None
    if name in ("to", "type_as"):
        return lambda z, *_: Complex.of(z) if _is_complex(node) else z.real
    if name == "sym_size":
        return lambda z, axis: z.real.shape[axis]
    if graphs.moves_data(node) or name in _LINEAR:
        return functools.partial(_linear, call, takes_numbers=name in ("add", "sub", "rsub", "where"))
    return functools.partial(_bilinear, call) if name in _BILINEAR else _RULES.get(name)


def _is_pair(x: object) -> bool:
    return isinstance(x, Complex)


def _linear(call: Callable[..., Any], *arguments: Any, takes_numbers: bool) -> Complex:
    """Makes the call on the real parts, and again on the imaginary ones."""

    def widened(x: Any) -> Any:
        return Complex.of(x) if isinstance(x, Tensor) and x.is_floating_point() else x

    given = list(pytree.tree_map(widened, arguments, is_leaf=_is_pair))
    if takes_numbers:
        given[1] = Complex.of(given[1])
    sides = (pytree.tree_map_only(Complex, operator.itemgetter(at), given, is_leaf=_is_pair) for at in range(2))
    return Complex(*(call(*side) for side in sides))


def _bilinear(call: Callable[..., Any], *arguments: Any) -> Complex:
    """Multiplies the call out, one complex operand at a time."""
    leaves, structure = pytree.tree_flatten(arguments, is_leaf=_is_pair)
    at = next(at for at, x in enumerate(leaves) if isinstance(x, Complex | complex))

    def with_part(part: Any) -> Any:
        given = pytree.tree_unflatten([*leaves[:at], part, *leaves[at + 1 :]], structure)
        return (
            _bilinear(call, *given) if any(isinstance(x, Complex | complex) for x in leaves[at + 1 :]) else call(*given)
        )

    real, imag = Complex.of(leaves[at]).each(with_part)
    return Complex(real.real - imag.imag, real.imag + imag.real) if _is_pair(real) else Complex(real, imag)


_product = functools.partial(_bilinear, operator.mul)


def _power(z: Complex) -> Tensor:
    result: Tensor = z.real * z.real + z.imag * z.imag
    return result


def _quotient(z: Any, divisor: Any) -> Complex:
    if isinstance(divisor, Complex | complex):
        z, divisor = _product(z, (divisor := Complex.of(divisor)).conjugate()), _power(divisor)
    return Complex(z.real / divisor, z.imag / divisor)


def _polar(magnitude: Tensor, angle: Tensor) -> Complex:
    return Complex(magnitude * angle.cos(), magnitude * angle.sin())


_RULES: dict[str, Callable[..., Any]] = {
    **{f"fft_{name}": functools.partial(fourier.transform, name) for name in fourier.TRANSFORMS},
    **{
        f"fft_{name}{axes}": functools.partial(fourier.along_axes, name) for name in fourier.TRANSFORMS for axes in "2n"
    },
    **dict.fromkeys(("conj", "conj_physical"), Complex.conjugate),
    **dict.fromkeys(("abs", "absolute"), lambda z: _power(z).sqrt()),
    "angle": lambda z: torch.atan2(z.imag, z.real),
    "complex": lambda real, imag: (
        Complex(*torch.broadcast_tensors(real, imag)) if real.shape != imag.shape else Complex(real, imag)
    ),
    "div": _quotient,
    "exp": lambda z: _polar(z.real.exp(), z.imag),
    "imag": lambda z: z.imag,
    "polar": _polar,
    "real": lambda z: z.real,
    "square": lambda z: _product(z, z),
    "view_as_complex": lambda x: Complex(x.select(-1, 0), x.select(-1, 1)),
    "view_as_real": lambda z: torch.stack(z, -1),
}
