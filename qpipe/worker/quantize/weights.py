"""Finds the weights of convolutions and linear layers in the saved Q/DQ graph, and gives them their bits."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qpipe.worker.ir import graphs, origins, products, qdq
from qpipe.worker.ir.rewrite import Builder
from qpipe.worker.quantize import unfolded

_HAS_WEIGHTS = re.compile(r"conv|linear|matmul|mm$|einsum|tensordot|lstm|gru|rnn")
"""This matches the model's own call. A lowering also makes layers of pools, whose weights have to stay exact."""


@dataclass(eq=False)
class Weight:
    """Calls that share a weight have to go on sharing it, or the program would hold a copy for each."""

    module: GraphModule
    calls: list[Node]
    value: Tensor
    bits: int

    @property
    def places(self) -> list[Node]:
        """Lists the DQs through which its calls read it."""
        return list(dict.fromkeys(graphs.arguments(call)["weight"] for call in self.calls))

    @property
    def biases(self) -> list[Node]:
        """Lists the biases as the calls read them, if each call has one that no other layer reads."""
        given = [graphs.arguments(call)["bias"] for call in self.calls]
        are_own = all(x and _stored(x).op == "get_attr" and set(_readers(x)) <= {*self.calls} for x in given)
        return list(dict.fromkeys(given)) if are_own else []

    def steps(self, bits: int) -> Tensor:
        """Gives the scales at which its largest values just fit, in a shape that broadcasts over it."""
        quantize = graphs.source(self.places[0])
        axes = [axis for axis in range(self.value.dim()) if axis != graphs.arguments(quantize).get("axis")]
        note = unfolded.note(quantize)
        assert note
        return (self.value.abs().amax(axes, keepdim=True) / highest_code(bits)).clamp(min=note.least_scale)

    def pin(self, steps: Tensor) -> None:
        """Sets its scales, and those of the biases that follow from them."""
        for place in self.places:
            unfolded.set_scale(graphs.source(place), steps.flatten())
            for call in _readers(place):
                bias = unfolded.quantizer_of(graphs.arguments(call).get("bias") if graphs.schema(call) else None)
                if bias and (note := unfolded.note(bias)) and note.input_scale:
                    unfolded.set_scale(bias, torch.tensor([note.input_scale]) * steps.flatten())

    def replace(self, value: Tensor, bias_change: Tensor) -> None:
        for quantize in dict.fromkeys(map(graphs.source, self.places)):
            quantize.update_arg(0, Builder(quantize).parameter(value))
        for bias in dict.fromkeys(unfolded.quantizer_of(x) or x for x in self.biases):
            changed = (
                graphs.attribute(self.module, graphs.source(bias) if qdq.is_quantize(bias) else bias) + bias_change
            )
            if qdq.is_quantize(bias):
                bias.update_arg(0, Builder(bias).parameter(changed))
            else:
                bias.replace_all_uses_with(Builder(min(bias.users)).parameter(changed))

    def narrow(self) -> None:
        """Has it rounded to its bits. TOSA packs weights whose limits are 7, if activations have 8 bits."""
        inputs = [unfolded.quantizer_of(graphs.source(call)) for call in self.calls]
        limit = 7 if self.bits <= 4 and all(x and graphs.value(x).dtype == torch.int8 for x in inputs) else 127
        # XNNPACK packs those whose limits are -8 and 7.
        lowest = -8 if limit == 7 and all(x and qdq.is_dynamic(x) for x in inputs) else -limit
        quantizers = list(map(graphs.source, self.places))
        if self.bits < 8 or any(graphs.arguments(x)["quant_max"] != limit for x in quantizers):
            for quantize in quantizers:
                unfolded.set_argument(quantize, "quant_min", lowest)
                unfolded.set_argument(quantize, "quant_max", limit)
            self.pin(self.steps(self.bits))


def highest_code(bits: int) -> int:
    return (1 << bits - 1) - 1


def settle(module: GraphModule, bits: Callable[[Node], int | None]) -> list[Weight]:
    """Gives each layer its bits, and lists the learned weights in the order of their first use."""
    learned: dict[object, Weight] = {}
    for call in filter(_has_plain_weight, graphs.calls(module, *products.NAMES)):
        place, origin = graphs.arguments(call)["weight"], origins.of(call)
        weight = Weight(module, [call], graphs.attribute(module, _stored(place)).detach(), 8)
        if origin and not _HAS_WEIGHTS.search(origin.op):
            weight.narrow()
            continue
        weight.bits = max(bits(user) or 8 for user in _readers(place))
        content = hashlib.sha256(graphs.raw_bytes(weight.value)).digest()
        key = content, weight.value.shape, weight.steps(8).shape, weight.bits, call.target, products.groups(call)
        if learned.setdefault(key, weight) is not weight:
            learned[key].calls.append(call)
    for weight in learned.values():
        weight.narrow()
    return list(learned.values())


def _stored(place: Node) -> Node:
    return graphs.source(quantize) if (quantize := unfolded.quantizer_of(place)) else place


def _readers(place: Node) -> list[Node]:
    """Conversion gives each reader of a Q its own DQ."""
    quantize = unfolded.quantizer_of(place)
    return [user for copy in (quantize.users if quantize else [place]) for user in copy.users]


def _has_plain_weight(call: Node) -> bool:
    """A plain weight is stored, and has symmetric scales: one in all, or one for each output channel."""
    quantize = unfolded.quantizer_of(place := graphs.arguments(call)["weight"])
    if not (quantize and (note := unfolded.note(quantize)) and note.least_scale is not None):
        return False
    given, axis = graphs.arguments(quantize), products.output_axis(call)
    is_stored = _stored(place).op == "get_attr" and len(graphs.shape(place)) > 1
    return is_stored and given["quant_max"] in (7, 127) and given.get("axis", axis) == axis  # others are a plugin's
