"""Turns a command stream into actions, with every address checked and every weight decoded."""

from dataclasses import dataclass

import numpy as np

from qpipe.worker.backends.ethos_u.interpreter import commands
from qpipe.worker.backends.ethos_u.interpreter.commands import Command
from qpipe.worker.backends.ethos_u.interpreter.errors import StreamError, blaming
from qpipe.worker.backends.ethos_u.interpreter.hardware import Hardware
from qpipe.worker.backends.ethos_u.interpreter.memory import CONSTANTS, LARGEST_REGION, Machine, Regions
from qpipe.worker.backends.ethos_u.interpreter.operations import Operation, dma, kernel
from qpipe.worker.backends.ethos_u.interpreter.planning import Planning
from qpipe.worker.backends.ethos_u.interpreter.registers import Registers

_WITHOUT_EFFECT = ("NPU_OP_IRQ", "NPU_OP_PMU_MASK")


@dataclass
class Jump:
    command: Command
    is_conditional: bool
    to: int | None
    """It goes to the action with this index, or stops if that is None."""


@dataclass(frozen=True)
class Wait:
    is_for_dma: bool
    leaves: int
    """This many of the latest DMAs, or kernel operations, may still be in flight after it."""


Action = Operation | Jump | Wait


def plan(stream: bytes, hardware: Hardware, regions: Regions, constants: bytes) -> list[Action]:
    listing = list(commands.decode(stream, hardware))
    if not listing or listing[-1].name != "NPU_OP_STOP":
        raise StreamError(f"the stream ends at offset {len(stream):#x} without NPU_OP_STOP")
    targets = {command.payload for command in listing if command.name == "NPU_OP_BRANCH"}
    # Untouched pages cost nothing, so the size of a fast scratch need not be known yet.
    known = {region: np.zeros((1, min(size, LARGEST_REGION)), np.uint8) for region, size in regions.sizes.items()}
    known[CONSTANTS] = np.frombuffer(constants, np.uint8)[None]
    actions: list[Action] = []
    action_at = {}
    planning = Planning(hardware, Registers(hardware), regions, Machine(known))
    for command in listing:
        action_at[command.offset] = len(actions)
        if command.offset in targets:  # what the registers hold depends on the way here
            planning.registers.clear()
        if not command.is_operation:
            planning.registers[command.name] = command
        elif command.name not in _WITHOUT_EFFECT:
            with blaming(command):
                actions.append(_action(planning, command))
    for action in actions:
        if isinstance(action, Jump) and action.command.name == "NPU_OP_BRANCH":
            if action.command.payload not in action_at:
                raise StreamError(f"{action.command} goes to {action.command.payload:#x}, where no command starts")
            action.to = action_at[action.command.payload]
    return actions


def _action(planning: Planning, command: Command) -> Action:
    if command.name == "NPU_OP_STOP":
        return Jump(command, is_conditional=False, to=None)
    if command.name == "NPU_OP_BRANCH":
        return Jump(command, is_conditional=bool(command.bits(0)), to=None)
    if command.name in ("NPU_OP_DMA_WAIT", "NPU_OP_KERNEL_WAIT"):
        return Wait(is_for_dma=command.name == "NPU_OP_DMA_WAIT", leaves=command.parameter)
    planning.reads.clear()
    planning.fixed.clear()
    if command.name == "NPU_OP_DMA_START":
        return dma.transfer(planning, command)
    return kernel.kernel_operation(planning, command)
