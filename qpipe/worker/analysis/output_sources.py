"""Reads from the graph which tensors an output is put together from, and which of those are activations."""

from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from qpipe.facts import Origin
from qpipe.worker.analysis import choices
from qpipe.worker.ir import detection, graphs, origins, sizes

_PROBABILITIES = ("softmax", "safe_softmax", "sigmoid", "hardsigmoid")
_ACTIVATIONS = (
    *("log_softmax", "log_sigmoid", "tanh", "silu", "gelu", "mish", "hardswish"),
    *("leaky_relu", "prelu", "elu", "celu", "selu"),
)
"""These flatten what is far from their knee, so a column of theirs that hardly varies is switched off and not lost."""
_POOLS = ("mean", "amax", "avg_pool", "max_pool", "adaptive_avg_pool", "adaptive_max_pool")


@dataclass(frozen=True)
class Source:
    """Describes one of the tensors that are concatenated into an output."""

    number: int
    where: str
    origin: Origin | None


@dataclass(frozen=True)
class Sources:
    """Describes what one output is made of. The default is one tensor of quantities, such as a linear layer gives."""

    are_probabilities: bool = False
    """The error of probabilities is judged as it is, however little they vary."""
    quantities: Tensor | bool = True
    """This says for each element whether its column is judged by itself. An activation's column is not."""
    are_rectified: bool = False
    """The output is the result of one ReLU, or of another clamp."""
    numbers: Tensor | None = None
    """This gives each element the number of its part. Constants have 0."""
    parts: list[Source] = field(default_factory=list)

    @classmethod
    def of_outputs(cls, module: GraphModule) -> list[Self]:
        fixed = graphs.constants(module)
        is_sized = all(sizes.is_fixed(graphs.value(node)) for node in graphs.inputs(module))
        return [cls._of(module, output, fixed, is_sized) for output in graphs.outputs(module)]

    @classmethod
    def _of(cls, module: GraphModule, output: Node, fixed: set[Node], is_sized: bool) -> Self:
        if output in detection.chosen(module):  # boxes in pixels would hide the errors of their scores
            behind = choices.scores(module, output)
            numbers = torch.cat([torch.full([graphs.value(x).numel()], at) for at, x in enumerate(behind, 1)])
            parts = [
                Source(at, f", as chosen from {graphs.described(_producer(graphs.source(x))[0])},", origins.of(x))
                for at, x in enumerate(behind, 1)
            ]
            return cls(True, quantities=False, numbers=numbers, parts=parts)
        if choices.is_choice(output):
            return cls(all(map(_is_probability, choices.scores(module, output))), quantities=False)
        nodes: list[Node] = []
        numbers = _numbers(output, nodes, fixed, {}).long() if is_sized else torch.zeros(0)
        present = [number for number in numbers.unique().tolist() if number]
        if len(present) < 2:
            source = nodes[present[0] - 1] if present else output
            is_rectified = bool(graphs.clamp_bounds(_producer(source)[0]))
            return cls(_is_probability(source), _holds_quantities(source), is_rectified)
        return cls(
            all(_is_probability(nodes[number - 1]) for number in present),
            torch.tensor([True, *map(_holds_quantities, nodes)])[numbers],
            numbers=numbers,
            parts=[Source(number, _slices(numbers == number), origins.of(nodes[number - 1])) for number in present],
        )


def _operator(node: Node) -> str:
    """Names a node's operator as the model has it, whatever it has been lowered to."""
    return origin.op if (origin := origins.of(node)) else origins.op_name(node)


def _producer(node: Node) -> tuple[Node, bool]:
    """Goes back past the calls that only move or pool one tensor. Also tells whether any of them pools."""
    is_pooled = False
    while node.op == "call_function" and node.all_input_nodes:
        pools = _operator(node).startswith(_POOLS)
        if not (pools or (graphs.moves_data(node) and len(node.all_input_nodes) == 1)):
            break
        node, is_pooled = graphs.source(node), is_pooled or pools
    return node, is_pooled


def _is_probability(node: Node) -> bool:
    return _operator(_producer(node)[0]) in _PROBABILITIES


def _holds_quantities(node: Node) -> bool:
    """Tells whether columns can be judged. Zeros show that a ReLU's column is off, unless a pool has blurred them."""
    last, is_pooled = _producer(node)
    return _operator(last) not in (*_PROBABILITIES, *_ACTIVATIONS) and not (is_pooled and graphs.clamp_bounds(last))


def _slices(mask: Tensor) -> str:
    spans = [(int(indices.min()), int(indices.max()) + 1) for indices in mask.nonzero().T]
    each = (":" if span == (0, size) else "{}:{}".format(*span) for span, size in zip(spans, mask.shape, strict=True))
    return f"[{', '.join(each)}]"


def _numbers(node: Node, sources: list[Node], fixed: set[Node], known: dict[Node, Any]) -> Any:
    """Numbers each element by the computed tensor that it is a copy of, by running the moves on those numbers."""
    if node not in known:
        only_floats = all(map(graphs.is_float, node.all_input_nodes))
        if graphs.moves_data(node) and only_floats and not graphs.mutates(node) and node not in fixed:
            moved = graphs.evaluate(node, lambda x: _numbers(x, sources, fixed, known))
            # What a move fills in by itself, such as padding, is a constant.
            numbers = torch.arange(len(sources) + 1.0)
            known[node] = pytree.tree_map_only(Tensor, lambda x: x.where(torch.isin(x, numbers), 0), moved)
        else:
            sources.append(node)
            number = 0 if node in fixed else len(sources)
            known[node] = pytree.tree_map_only(Tensor, lambda x: torch.full(x.shape, float(number)), graphs.value(node))
    return known[node]
