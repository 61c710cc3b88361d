"""Holds the base classes of the passes that replace an operator with a decomposition."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar

import torch
from torch.fx import GraphModule, Node

from qpipe.fixes import Context, Declined, Fix, Kind, Repaired
from qpipe.targets.base import Feature
from qpipe.worker.ir import decompositions, graphs, patterns, products
from qpipe.worker.ir.decompositions import Cost, Decomposition, Refused
from qpipe.worker.ir.rewrite import Builder, Constants

_MANY_OPERATORS = 32
_MANY_WEIGHTS = 1024
_MANY_PRODUCTS = 16
"""This counts for each element of the result, where the layer had no multiplications."""


class Lowering(Fix):
    kind: ClassVar[Kind] = "lowering"
    requires: ClassVar[tuple[Feature, ...]] = ("integer-only",)
    satisfies = "cpu-fallback"

    @abstractmethod
    def decomposition(self, node: Node, context: Context) -> Decomposition | None:
        """Gives the function that replaces a call, or None if the target can take the call as it is."""

    def apply(self, module: GraphModule, context: Context) -> Iterator[Node | Repaired | Declined]:
        pending, constants = list(filter(graphs.schema, graphs.calls(module))), None
        while pending:
            node = pending.pop(0)
            if not (_computes_reals(node) and (decomposition := self.decomposition(node, context))):
                continue
            constants = constants or Constants(module)
            if node in constants:
                continue
            try:
                if context.stays_float(node) and not context.target.decomposes_floats:
                    raise Refused("the spec keeps it in float")
                traced, inputs = decompositions.trace(decomposition, node, constants)
            except Refused as refusal:
                yield Declined(node, str(refusal))
                continue
            cost = Cost.of(graphs.calls(traced), Constants(traced))
            yield Repaired(node, note) if (note := _surcharge(node, Cost.of([node], constants), cost)) else node
            build = Builder(node)
            build.replace(result := build.inline(traced, inputs))
            if isinstance(result, Node):
                _clamp_before_moving(result, build.made)
            constants.add(x for x in build.made if x.op == "get_attr")
            pending[:0] = (x for x in build.made if graphs.schema(x) and x.target is not node.target)


class ConvolutionLowering(Lowering):
    def apply(self, module: GraphModule, context: Context) -> Iterator[Node | Repaired | Declined]:
        """Folds batch norms first, as the quantizer folds none across the data movement that ends a decomposition."""
        for norm in graphs.calls(module, "batch_norm"):
            layer = graphs.source(norm)
            is_convolution = graphs.schema(layer) and "groups" in graphs.arguments(layer) and len(layer.users) == 1
            is_lowered = is_convolution and self.decomposition(layer, context)
            if is_lowered and not any(map(context.stays_float, (layer, norm))):
                fold_norm(norm, layer, Constants(module))
        yield from super().apply(module, context)


def lacks(node: Node, context: Context) -> bool:
    """Tells whether the target has no integer kernel for the operator at all."""
    return node.target not in context.annotated or graphs.is_call(node, *context.target.lacks)


def _computes_reals(node: Node) -> bool:
    reals = [x for x in (node, *node.all_input_nodes) if graphs.is_float(x)]
    keeps_its_type = graphs.arguments(node).get("dtype") in (None, torch.float32)
    return node in reals and len(reals) > 1 and keeps_its_type and not graphs.writes_state(node)


def _surcharge(node: Node, before: Cost, after: Cost) -> str:
    """Describes each cost of a decomposition that is far above the layer's own."""
    parts = []
    if after.operators > _MANY_OPERATORS:
        parts.append(f"{after.operators:,} operators in place of one")
    if after.weights > max(_MANY_WEIGHTS, 2 * before.weights):
        parts.append(f"{after.weights:,} weights in place of {before.weights:,}")
    if before.products and after.products > 2 * before.products:
        parts.append(f"{after.products / before.products:.1f} times the multiplications")
    elif not before.products and after.weights > 2 * before.weights:
        values = map(graphs.value, (node, *node.all_input_nodes))
        largest = max(x.numel() for x in values if isinstance(x, torch.Tensor))
        if after.products > _MANY_PRODUCTS * largest:
            parts.append(f"{after.products // largest:,} multiplications for each element")
    return ", ".join(parts)


def _clamp_before_moving(result: Node, made: list[Node]) -> None:
    """Puts a ReLU before the data movement that ends a decomposition, where it is free and halves the layer's range."""
    clamp, layer = next(iter(result.users), result), result
    while layer in made and len(layer.users) == 1 and graphs.is_call(layer, "reshape", "permute", "slice"):
        layer = graphs.source(layer)
    is_a_layer = layer in made and len(layer.users) == 1 and graphs.is_call(layer, "conv1d", "conv2d", "linear")
    if layer is not result and is_a_layer and graphs.clamp_bounds(clamp):
        (move,) = layer.users
        move.replace_input_with(layer, Builder(move, like=clamp)(clamp.target, layer, *clamp.args[1:], **clamp.kwargs))
        Builder(clamp).replace(result)


def fold_norm(norm: Node, layer: Node, constants: Constants) -> None:
    """Moves a batch norm into the weights of the layer before it, if all of those are constants."""
    given, affine = graphs.arguments(layer), patterns.frozen_norm(norm, constants)
    if not affine or any(x not in constants for x in layer.all_input_nodes[1:]):
        return
    (gain, offset), weight, build = affine, constants[given["weight"]], Builder(layer)
    matrices = products.as_matrices(layer, weight) * gain.view(given["groups"], -1, 1)
    weight = products.as_weight(layer, matrices, weight)
    bias = constants[given["bias"]] if given["bias"] else torch.zeros_like(gain)
    graphs.set_arguments(layer, weight=build.constant(weight), bias=build.constant(bias * gain + offset))
    Builder(norm).replace(layer if isinstance(graphs.value(norm), torch.Tensor) else [layer])
