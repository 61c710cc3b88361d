"""Defines the operators through which a value passes from one call of a method to another.

No pass or quantizer knows them, so they mark where an iteration's graph is cut into its methods. See `iterations`.
"""

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

RESTART = -1
"""This event begins a sequence. Zero stands for no event, and those from 1 on number the commands to call first."""


@torch.library.custom_op("qpipe::read_state", mutates_args=())
def _read(state: Tensor) -> Tensor:
    return state.clone()


@torch.library.custom_op("qpipe::write_state", mutates_args=())
def _write(state: Tensor, value: Tensor, event: Tensor | None, when: int, method: str) -> Tensor:
    """A command's write counts only in an iteration that has its event."""
    return (value if event is None or int(event) == when else state).to(state.dtype, copy=True)


@torch.library.custom_op("qpipe::fed_input", mutates_args=())
def _feed(given: Tensor, fed: Tensor, event: Tensor | None, output: int) -> Tensor:
    """The data gives the input's value only until the output that feeds it has one."""
    return (given if event is not None and int(event) == RESTART else fed).to(given.dtype, copy=True)


for _operator in (_read, _write, _feed):
    _operator.register_fake(lambda first, *_: torch.empty_like(first, memory_format=torch.contiguous_format))

READ, WRITE, FEED = (getattr(torch.ops.qpipe, name).default for name in ("read_state", "write_state", "fed_input"))
ALL = (READ, WRITE, FEED)


def calls(module: GraphModule, *operators: object) -> list[Node]:
    """Lists the calls of some of these operators, or of all three."""
    return [node for node in module.graph.nodes if node.target in (operators or ALL)]
