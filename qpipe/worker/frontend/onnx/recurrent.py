"""Holds ONNX's recurrent layers, as PyTorch's own wherever that has them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from qpipe.worker.frontend.imported.operands import Function, numbers, require
from qpipe.worker.frontend.onnx.table import OPERATORS

_GATES = {"LSTM": (0, 2, 3, 1), "GRU": (1, 0, 2), "RNN": (0,)}
"""PyTorch has ONNX's gates in this order."""
_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}


def _layer(kind: str) -> Function:
    def call(
        x: Tensor,
        weight: Tensor,
        recurrence: Tensor,
        bias: Tensor | None = None,
        lengths: Tensor | None = None,
        *others: Tensor | None,
        activations: list[str] | None = None,
        direction: str = "forward",
        hidden_size: int = 0,
        input_forget: int = 0,
        layout: int = 0,
        linear_before_reset: int = 0,
    ) -> list[Tensor]:
        def by_time(tensor: Tensor) -> Tensor:
            return tensor.transpose(0, 1) if layout else tensor

        x, directions, size = by_time(x), len(weight), recurrence.shape[-1]
        require(activations=not activations or activations == _ACTIVATIONS[kind] * directions)
        require(sequence_lens=lengths is None or set(numbers(lengths, "sequence_lens")) == {len(x)})
        require(P=len(others) < 3 or others[2] is None, input_forget=not input_forget)
        given = (*others, None, None)[: 2 if kind == "LSTM" else 1]
        states = [torch.zeros(directions, x.shape[1], size) if own is None else by_time(own) for own in given]
        biases = (torch.zeros(directions, 2 * weight.shape[1]) if bias is None else bias).chunk(2, 1)
        parameters = [_in_order(own[at], kind) for at in range(directions) for own in (weight, recurrence, *biases)]
        x = x.flip(0) if direction == "reverse" else x
        if kind == "GRU" and not linear_before_reset:
            y, *states = _reset_first(x, states[0], parameters)
        else:
            layer: Callable[..., Any] = {"LSTM": torch.lstm, "GRU": torch.gru, "RNN": torch.rnn_tanh}[kind]  # type: ignore[assignment]
            y, *states = layer(
                x, states if kind == "LSTM" else states[0], parameters, True, 1, 0, False, directions == 2, False
            )
        y = (y.flip(0) if direction == "reverse" else y).reshape(len(x), -1, directions, size)
        return [y.permute(1, 0, 2, 3) if layout else y.permute(0, 2, 1, 3), *map(by_time, states)]

    return call


def _in_order(gates: Tensor, kind: str) -> Tensor:
    parts = gates.chunk(len(_GATES[kind]))
    return torch.cat([parts[at] for at in _GATES[kind]])


def _reset_first(x: Tensor, initial: Tensor, parameters: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Unrolls the GRU that resets its state before the product, which PyTorch does not have."""
    sequences, lasts, size = [], [], initial.shape[-1]
    for direction, hidden in enumerate(initial):
        weight, recurrence, bias, own_bias = parameters[4 * direction :][:4]
        projected, results = functional.linear(x, weight, bias + own_bias), []
        for time in reversed(range(len(x))) if direction else range(len(x)):
            gates, candidate = projected[time].split([2 * size, size], 1)
            reset, update = (gates + functional.linear(hidden, recurrence[: 2 * size])).sigmoid().chunk(2, 1)
            new = (candidate + functional.linear(reset * hidden, recurrence[2 * size :])).tanh()
            results.append(hidden := new + update * (hidden - new))
        sequences.append(torch.stack(results[::-1] if direction else results))
        lasts.append(hidden)
    return torch.cat(sequences, 2), torch.stack(lasts)


OPERATORS |= {kind: _layer(kind) for kind in _GATES}
