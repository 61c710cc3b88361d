"""Says why a quantizer has left a call in float. No quantizer gives its reasons, so they are read from the graph."""

from collections.abc import Collection, Container, Iterator
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.worker.ir import graphs, origins, products, qdq


def reasons(module: GraphModule, fixed: Container[Node], known: Collection[Any]) -> dict[str, str]:
    """The keys are `Origin.node`s. `known` has the operators that the quantizer takes."""
    found: dict[str, tuple[int, str]] = {}
    for node in graphs.calls(module):
        if (
            (origin := origins.of(node))
            and graphs.schema(node)
            and node not in fixed
            and _is_in_float(node, fixed, known)
        ):
            reason = next((rank, why) for rank, why in enumerate(_candidates(node, origin.op, fixed, known)) if why)
            found[origin.node] = min(reason, found.get(origin.node, reason), key=lambda pair: pair[0])
    return {name: why for name, (_, why) in found.items()}


def _is_in_float(node: Node, fixed: Container[Node], known: Collection[Any]) -> bool:
    if qdq.is_conversion(node) or graphs.is_call(node, "assert_tensor_metadata"):
        return False
    reals = [x for x in node.all_input_nodes if graphs.is_float(x) and x not in fixed]
    gives_codes = graphs.is_float(node) and all(map(qdq.is_quantize, graphs.users(node)))
    takes_codes = all(qdq.is_dequantize(x) or x in fixed for x in node.all_input_nodes)
    is_quantized = gives_codes and takes_codes and (node.target in known or not known)
    return (bool(reals) or graphs.is_float(node)) and not is_quantized


def _candidates(node: Node, op: str, fixed: Container[Node], known: Collection[Any]) -> Iterator[str | None]:
    """Yields None for each reason that does not hold. The most telling come first, and the last always holds."""
    name, operands = origins.op_name(node), [x for x in node.all_input_nodes if isinstance(graphs.value(x), Tensor)]
    is_cast = name in ("to", "type_as") and not graphs.is_float(node)
    yield f"it turns real values into {_dtype(node)}, which their codes cannot do" if is_cast else None
    whole = next((x for x in operands if not graphs.is_float(x) and x not in fixed), None)
    is_arithmetic = name not in ("where", "masked_fill", "embedding") and not graphs.moves_data(node)
    yield f"it computes with {_described(whole)}, which has no scale" if whole and is_arithmetic else None
    subject = name if name == op else f"{name}, which it needs"
    yield f"the target has no integer form of {subject}" if known and node.target not in known else None
    yield f"it chooses by {_described(whole)}, which the target cannot do on codes" if whole else None
    is_computed = graphs.is_call(node, *products.NAMES) and graphs.arguments(node)["weight"] not in fixed
    yield (
        "its weights are computed as it runs, and the integer kernel takes only constant ones" if is_computed else None
    )
    follows = graphs.moves_data(node) or graphs.clamp_bounds(node)
    yield None if follows else f"the target's integer form of {name} does not take {_arguments(node, operands)}"
    yield "it would take its scale from the operators beside it, and those are in float"


def _dtype(node: Node) -> str:
    return graphs.dtype_name(graphs.value(node).dtype)


def _described(node: Node) -> str:
    origin = origins.of(node) if node.op == "call_function" else None
    return f"the {_dtype(node)} result of {origin.op}" if origin else f"an input of {_dtype(node)}"


def _arguments(node: Node, operands: list[Node]) -> str:
    """Lists the shapes, and the options that do not have their defaults."""
    defaults = {x.name: x.default_value for x in graphs.schema(node).arguments if x.has_default_value()}
    given = {key: x for key, x in graphs.arguments(node).items() if not isinstance(x, Node)}
    options = ", ".join(f"{key}={x}" for key, x in given.items() if key not in defaults or x != defaults[key])
    shapes = " and ".join(str(graphs.shape(x)) for x in operands[:2])
    return f"the {'shapes' if operands[1:] else 'shape'} {shapes}" + (f" with {options}" if options else "")
