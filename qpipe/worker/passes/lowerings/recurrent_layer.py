import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from qpipe.errors import StageError
from qpipe.fixes import Context
from qpipe.worker.ir import decompositions, graphs, origins
from qpipe.worker.ir.decompositions import Decomposition
from qpipe.worker.ir.origins import op_name
from qpipe.worker.passes.lowering import Lowering, lacks
from qpipe.worker.passes.lowerings import _axes

State = list[Tensor] | None
"""This is the hidden state, and an LSTM's cell state. None stands for all zeros."""


class Weights(NamedTuple):
    input: Tensor
    hidden: Tensor
    input_bias: Tensor | None = None
    hidden_bias: Tensor | None = None
    projection: Tensor | None = None


Update = Callable[[Tensor, State, Weights], list[Tensor]]
"""Computes the next state from one time step's input, which has been through its linear layer."""


class RecurrentLayer(Lowering):
    """Unrolls an RNN, a GRU or an LSTM, or one of their cells, into linear layers, lookup tables and arithmetic.

    The inputs of all time steps go through one linear layer. The weights are stored once, but each time step adds a
    dozen or so operators, and each of those takes flash and some of the runtime's RAM. For a long sequence, give the
    model a cell and a state, and call it once for each time step.
    """

    name = "recurrent-layer"

    most_steps: int = 256
    """One module may have so many time steps, over all its layers and directions. A longer one stops the build."""

    def decomposition(self, node: Node, context: Context) -> Decomposition | None:
        name, given = op_name(node), graphs.arguments(node)
        if not (update := _UPDATES.get(name.removesuffix("_cell"))) or "batch_sizes" in given:
            return None
        if name.endswith("_cell"):
            return functools.partial(_cell, update=update)
        if not lacks(node, context) and not _projects(node):
            return None
        length = graphs.shape(given["input"])[given["batch_first"]]
        steps = length * graphs.shape(_first(given["hx"]))[0]
        if steps > self.most_steps and not context.stays_float(node):
            origin = origins.nearest(node)
            raise StageError(
                f"{origin or name} would be unrolled into {steps:,} steps",
                hint=f"call a cell once for each step, or set fixes.options.{self.name}.most_steps to {steps}",
                call=origin.node if origin else None,
            )
        return functools.partial(_layers, update=update)


def _first(state: Any) -> Any:
    return state[0] if isinstance(state, Sequence) else state


def _projects(node: Node) -> bool:
    state = graphs.arguments(node)["hx"]
    return isinstance(state, Sequence) and graphs.shape(state[0]) != graphs.shape(state[1])


def _plain(activation: Callable[[Tensor], Tensor], gates: Tensor, state: State, weights: Weights) -> list[Tensor]:
    return [activation(gates + functional.linear(state[0], weights.hidden) if state else gates)]


def _lstm(gates: Tensor, state: State, weights: Weights) -> list[Tensor]:
    if state:
        gates = gates + functional.linear(state[0], weights.hidden)
    admit, keep, candidate, show = _parts(gates, 4)
    cell = admit.sigmoid() * candidate.tanh()
    if state:
        cell = cell + keep.sigmoid() * state[1]
    hidden = show.sigmoid() * cell.tanh()
    return [hidden if weights.projection is None else functional.linear(hidden, weights.projection), cell]


def _gru(gates: Tensor, state: State, weights: Weights) -> list[Tensor]:
    size = gates.shape[1] // 3
    both, candidate = gates[:, : 2 * size], gates[:, 2 * size :]
    recalled = None if weights.hidden_bias is None else weights.hidden_bias[2 * size :].expand(len(gates), -1)
    if state:
        both = both + functional.linear(state[0], weights.hidden[: 2 * size])
        recalled = functional.linear(state[0], weights.hidden[2 * size :], None if recalled is None else recalled[0])
    reset, keep = _parts(both.sigmoid(), 2)
    candidate = (candidate if recalled is None else candidate + reset * recalled).tanh()
    # Not as candidate + keep * (state - candidate): that difference has long tails, which calibration would clip.
    admitted = (1 - keep) * candidate
    return [admitted + keep * state[0] if state else admitted]


def _parts(gates: Tensor, count: int) -> list[Tensor]:
    size = gates.shape[1] // count
    return [gates[:, start : start + size] for start in range(0, gates.shape[1], size)]


_UPDATES: dict[str, Update] = {
    "rnn_tanh": functools.partial(_plain, torch.tanh),
    "rnn_relu": functools.partial(_plain, torch.relu),
    "lstm": _lstm,
    "gru": _gru,
}


def _gates(x: Tensor, weights: Weights, update: Update) -> Tensor:
    """Applies the input weights and both biases, but for the part that a GRU's reset gate multiplies."""
    if weights.input_bias is None or weights.hidden_bias is None:
        return functional.linear(x, weights.input)
    shared = len(weights.hidden_bias) * 2 // 3 if update is _gru else len(weights.hidden_bias)
    hidden_bias = functional.pad(weights.hidden_bias[:shared], (0, len(weights.hidden_bias) - shared))
    return functional.linear(x, weights.input, weights.input_bias + hidden_bias)


def _initial(given: Tensor | list[Tensor]) -> State:
    state = [given] if isinstance(given, Tensor) else list(given)
    return None if all(decompositions.is_constant(x) and not x.any() for x in state) else state


def _cell(
    x: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None, b_hh: Tensor | None, update: Update
) -> Tensor | list[Tensor]:
    weights = Weights(w_ih, w_hh, b_ih, b_hh)
    state = update(_gates(x, weights, update), _initial(hx), weights)
    return state[0] if isinstance(hx, Tensor) else state


def _layers(
    x: Tensor,
    hx: Any,
    params: list[Tensor],
    has_biases: bool,
    num_layers: int,
    bidirectional: bool,
    batch_first: bool,
    update: Update,
) -> list[Tensor]:
    directions = (1, -1) if bidirectional else (1,)
    initial, finals = _initial(hx), list[list[Tensor]]()
    each = len(params) // len(_first(hx))
    x = _axes.moved(x, 1, 0) if batch_first else x
    length, batch, _ = x.shape
    x = x.reshape(length * batch, -1)
    for _ in range(num_layers):
        halves = []
        for direction in directions:
            own = params[len(finals) * each :][:each]
            weights = Weights(*own) if has_biases else Weights(own[0], own[1], None, None, *own[2:])
            gates, state, outputs = _gates(x, weights, update), initial and [part[len(finals)] for part in initial], []
            for time in range(length)[::direction]:
                state = update(gates[time * batch : (time + 1) * batch], state, weights)
                outputs.append(state[0])
            assert state
            finals.append(state)
            halves.append(_joined(outputs[::direction], 0))
        x = _joined(halves, 1)
    x = x.reshape(length, batch, -1)
    states = [_joined(parts, 0).reshape(len(finals), batch, -1) for parts in zip(*finals, strict=True)]
    return [_axes.moved(x, 0, 1) if batch_first else x, *states]


def _joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    return torch.cat(list(parts), axis) if len(parts) > 1 else parts[0]
