"""Lowers BLOCKDEP in a blob, where an operation would start too early. Nothing else in it changes."""

import struct
from collections.abc import Iterable

from qpipe.worker.backends.ethos_u.interpreter import blob, commands
from qpipe.worker.backends.ethos_u.interpreter.hardware import Hardware
from qpipe.worker.backends.ethos_u.interpreter.hazards import EarlyStart


def with_safe_blockdep(data: bytes, hazards: Iterable[EarlyStart]) -> bytes:
    """Sets the register before each chain, and sets it back afterwards, since later operations keep its value."""
    before: dict[int, int] = {}
    after: dict[int, int] = {}
    for hazard in hazards:
        first, last = (hazard.chain[end].command.offset for end in (0, -1))
        before[first], after[last] = min(hazard.safe, before.get(first, hazard.safe)), hazard.blockdep
    payload = blob.Blob.read(data).driver_payload
    assert payload
    configuration, stream = blob.unwrap(payload)
    listing = list(commands.decode(stream, Hardware.from_configuration(configuration)))
    edited, starts, branches = bytearray(), {}, {}
    for command, end in zip(listing, [*(x.offset for x in listing[1:]), len(stream)], strict=True):
        starts[command.offset] = len(edited)
        if command.name == "NPU_OP_BRANCH":
            branches[len(edited)] = command.payload
        edited += (
            _setting(before.get(command.offset)) + stream[command.offset : end] + _setting(after.get(command.offset))
        )
    for offset, target in branches.items():
        struct.pack_into("<I", edited, offset + 4, starts[target])
    return blob.with_stream(data, bytes(edited))


def _setting(blockdep: int | None) -> bytes:
    return b"" if blockdep is None else struct.pack("<HH", commands.BLOCKDEP, blockdep)
