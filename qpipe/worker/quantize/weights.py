"""The weights of convolutions and linear layers, in a graph with observers."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import MinMaxObserver, PerChannelMinMaxObserver

from qpipe.worker.ir import graphs, origins, products
from qpipe.worker.ir.rewrite import Builder
from qpipe.worker.quantize import ranges

_HAS_WEIGHTS = re.compile(r"conv|linear|matmul|mm$|einsum|tensordot|lstm|gru|rnn")
"""Of the model's own call. A lowering also makes layers of pools and the like, whose weights have to stay exact."""


@dataclass(eq=False)
class Weight:
    """One tensor. Calls that share it have to go on sharing it, or the program would hold a copy for each."""

    module: GraphModule
    calls: list[Node]
    value: Tensor
    bits: int

    @property
    def places(self) -> list[Node]:
        """Where it passes an observer."""
        return list(dict.fromkeys(graphs.arguments(call)["weight"] for call in self.calls))

    @property
    def biases(self) -> list[Node]:
        """Empty unless each call has a bias that no other layer reads."""
        given = [graphs.arguments(call)["bias"] for call in self.calls]
        are_own = all(x and graphs.unobserved(x).op == "get_attr" and set(x.users) <= {*self.calls} for x in given)
        return list(dict.fromkeys(given)) if are_own else []

    def steps(self, bits: int) -> Tensor:
        """The scales at which its largest values just fit, in a shape that broadcasts over it."""
        observer = self._observers[0]
        axes = [axis for axis in range(self.value.dim()) if axis != getattr(observer, "ch_axis", None)]
        steps: Tensor = (self.value.abs().amax(axes, keepdim=True) / highest_code(bits)).clamp(min=observer.eps)
        return steps

    def pin(self, steps: Tensor) -> None:
        for observer in self._observers:
            ranges.pin(observer, steps.flatten(), observer.calculate_qparams()[1])

    def replace(self, value: Tensor, bias_change: Tensor) -> None:
        for place in self.places:
            place.update_arg(0, Builder(place).parameter(value))
        for bias in self.biases:
            reader = bias if bias.op == "call_module" else min(bias.users)
            changed = Builder(reader).parameter(graphs.attribute(self.module, graphs.unobserved(bias)) + bias_change)
            if reader is bias:
                bias.update_arg(0, changed)
            else:
                bias.replace_all_uses_with(changed)

    def narrow(self) -> None:
        """Have its observers round to its bits. TOSA packs weights whose limits are 7, if activations have 8 bits."""
        inputs = [self._observer(x) if x.op == "call_module" else None for x in map(graphs.source, self.calls)]
        limit = 7 if self.bits <= 4 and all(x and x.dtype == torch.int8 for x in inputs) else 127
        # XNNPACK packs those whose limits are -8 and 7.
        lowest = -8 if limit == 7 and all(getattr(x, "is_dynamic", False) for x in inputs) else -limit
        if self.bits < 8 or any(observer.quant_max != limit for observer in self._observers):
            for observer in self._observers:
                observer.quant_min, observer.quant_max = lowest, limit
            self.pin(self.steps(self.bits))

    @property
    def _observers(self) -> list[Any]:
        return list(map(self._observer, self.places))

    def _observer(self, place: Node) -> Any:
        return self.module.get_submodule(str(place.target))


def highest_code(bits: int) -> int:
    return (1 << bits - 1) - 1


def settle(module: GraphModule, bits: Callable[[Node], int | None]) -> list[Weight]:
    """Give each layer of a calibrated graph its bits. Gives the learned weights, in the order of first use."""
    learned: dict[object, Weight] = {}
    for call in filter(lambda x: _has_plain_weight(module, x), graphs.calls(module, *products.NAMES)):
        place, origin = graphs.arguments(call)["weight"], origins.of(call)
        weight = Weight(module, [call], graphs.attribute(module, graphs.source(place)).detach(), 8)
        if origin and not _HAS_WEIGHTS.search(origin.op):
            weight.narrow()
            continue
        weight.bits = max(bits(user) or 8 for user in place.users)
        content = hashlib.sha256(graphs.raw_bytes(weight.value)).digest()
        key = content, weight.value.shape, weight.steps(8).shape, weight.bits, call.target, products.groups(call)
        if learned.setdefault(key, weight) is not weight:
            learned[key].calls.append(call)
    for weight in learned.values():
        weight.narrow()
    return list(learned.values())


def _has_plain_weight(module: GraphModule, call: Node) -> bool:
    """One that is stored, and has symmetric scales: one in all, or one for each output channel."""
    place = graphs.arguments(call)["weight"]
    if (
        place.op != "call_module"
        or graphs.source(place).op != "get_attr"
        or len(graphs.shape(graphs.source(place))) < 2
    ):
        return False
    observer: Any = module.get_submodule(place.target)
    if getattr(observer, "quant_max", None) not in (7, 127):  # a plugin's limits are its own affair
        return False
    if isinstance(observer, PerChannelMinMaxObserver):
        return bool(observer.qscheme == torch.per_channel_symmetric and observer.ch_axis == products.output_axis(call))
    return isinstance(observer, MinMaxObserver) and observer.qscheme == torch.per_tensor_symmetric
