"""Holds TFLite's LSTM and SVDF. Their state is among their inputs, and lasts from call to call."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from qpipe.facts.model import Codes
from qpipe.worker.frontend.imported import codes
from qpipe.worker.frontend.imported.operands import require

_TANH = 4
_STATE = slice(18, 20)
_SUMS, _GATES = (Codes(dtype="int16", scale=2.0**-bits, zero_point=0) for bits in (12, 15))
"""The integer kernel has these encodings, whatever the model."""
HIGH_BYTE = 257
"""A 16-bit weight is so many times one symmetric byte, and another."""
_PARTS_OF_A_STEP = 64


def lstm(
    *given: Any,
    encodings: Sequence[Codes | None],
    fused_activation_function: int,
    cell_clip: float,
    time_major: bool,
    diagonal_recurrent_tensors: bool = False,
) -> Tensor:
    x, weights, recurrences, biases, state = given[0], given[1:5], given[5:9], given[12:16], given[_STATE]
    require(input_gate=weights[0] is not None, fused_activation_function=fused_activation_function == _TANH)
    for name, own in (("peephole", given[9:12]), ("projection", given[16:18]), ("layer norm", given[20:])):
        require(**{name: all(tensor is None for tensor in own)})
    require(diagonal_recurrent_tensors=not diagonal_recurrent_tensors)

    def rounded(encoding: Codes | None, y: Tensor) -> Tensor:
        return codes.rounded(y, encoding) if encoding and encodings[0] else y

    as_hidden, as_cell, as_sum, as_gate = (functools.partial(rounded, x) for x in (*encodings[_STATE], _SUMS, _GATES))
    axis, results, cell = 0 if time_major else 1, [as_hidden(state[0].clone())], as_cell(state[1].clone())
    projected = as_sum(functional.linear(x, torch.cat(weights), torch.cat(biases)))
    for time in range(x.shape[axis]):
        sums = as_sum(projected.select(axis, time) + as_sum(functional.linear(results[-1], torch.cat(recurrences))))
        admit, forget, candidate, emit = (
            as_gate(function(sums.narrow(1, at * cell.shape[1], cell.shape[1])))
            for at, function in enumerate((torch.sigmoid, torch.sigmoid, torch.tanh, torch.sigmoid))
        )
        cell = as_cell(as_cell(forget * cell) + as_cell(admit * candidate))
        cell = as_cell(cell.clamp(-cell_clip, cell_clip)) if cell_clip > 0 else cell
        results.append(as_hidden(emit * as_gate(cell.tanh())))
    state[0].copy_(results[-1])
    state[1].copy_(cell)
    return torch.cat([y.unsqueeze(axis) for y in results[1:]], axis)


def svdf(
    x: Tensor,
    features: Tensor,
    times: Tensor,
    bias: Tensor | None,
    state: Tensor,
    *,
    rank: int,
    encodings: Sequence[Codes | None],
    step: float,
) -> Tensor:
    """Filters the recent results of a linear layer. `step` is the output's, if that is quantized.

    The state has the units last, so that a call appends to it, and the filters are one depthwise convolution.
    """
    (filters, memory), units = times.shape, len(times) // rank
    as_state, of_times = (encodings[at] if encodings[0] else None for at in (4, 2))

    def rounded(encoding: Codes | None, y: Tensor) -> Tensor:
        return codes.rounded(y, encoding) if encoding else y

    newest = functional.linear(x, features.reshape(units, rank, -1).transpose(0, 1).reshape(filters, -1))
    older = [rounded(as_state, state.clone())[:, filters:]] if memory > 1 else []
    state.copy_(history := rounded(as_state, torch.cat([*older, rounded(as_state, newest)], 1)))
    image = history.reshape(len(x), memory * rank, 1, units).permute(0, 3, 1, 2)
    kernel = times.reshape(units, rank, memory).transpose(1, 2).reshape(units, 1, memory * rank, 1)
    if not of_times or of_times.dtype == "int8":
        return functional.conv2d(image, kernel, bias, groups=units).flatten(1)
    # No target has 16-bit weights, so each byte gets a convolution.
    whole, fine = (kernel / of_times.scale).round(), Codes(dtype="int16", scale=step / _PARTS_OF_A_STEP, zero_point=0)
    high = HIGH_BYTE * (whole / HIGH_BYTE).round()
    first, second = (
        rounded(fine, functional.conv2d(image, part * of_times.scale, own, groups=units))
        for part, own in ((high, None), ((whole - high).clamp(-127, 127), bias))
    )
    return (first + second).flatten(1)
