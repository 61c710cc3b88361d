"""Gives each planned tensor of a method its place."""

from dataclasses import dataclass, field
from typing import Any

from executorch.exir import schema

from qpipe.errors import UsageError
from qpipe.facts import lifetimes
from qpipe.facts.lifetimes import PERSISTENT_ARENA, Life, aligned
from qpipe.facts.packing import Allocation, pack
from qpipe.facts.program import Method, Tensor
from qpipe.worker.pte import aliases

CACHE_LINE = 32


@dataclass(kw_only=True)
class _Block(Allocation):
    life: Life
    ids: list[int] = field(default_factory=list)
    """These tensors share its bytes: itself, its views, and what is written over it in place."""


@dataclass(frozen=True)
class ArenaPlan:
    offsets: dict[int, int]
    """The keys are the ids of tensors."""
    size: int

    def apply(self, plan: Any) -> None:
        originals = aliases.of(plan)
        for index, value in enumerate(plan.values):
            if isinstance(value.val, schema.Tensor) and (place := value.val.allocation_info) and place.memory_id == 1:
                offset = self.offsets.get(originals.get(index, index), 0)
                place.memory_offset_high, place.memory_offset_low = divmod(offset, 1 << 32)
        plan.non_const_buffer_sizes[1] = self.size


def obstacle(method: Method) -> str | None:
    """Says why its lifetimes cannot be told from the file, if they cannot."""
    on_the_cpu = (call for call in method.instructions if call.delegate is None)
    if method.branches or any(call.is_primitive or not call.namespace for call in on_the_cpu):
        return "it branches, or has tensors that find their memory only as it runs"
    return None if len(method.arenas) in (2, 3) else "it has no arena, or more than two"


def place(method: Method, *, overlay: bool) -> ArenaPlan:
    """Places tensors so that the arena is as small as the live bytes allow, or nearly."""
    blocks = _blocks(method)
    for index, block in enumerate(blocks):
        for earlier, other in enumerate(blocks[:index]):
            if other.life.end >= block.life.start and not (overlay and other.life.hands_over_to(block.life)):
                block.neighbours.append(earlier)
                other.neighbours.append(index)
        if overlay:
            _keep_clear_of_scratch(block, method)
    scratch = max((x.scratch_bytes for x in method.delegates), default=0)
    bound = scratch if overlay else lifetimes.peak(x.life for x in blocks)
    offsets, size = pack(blocks, bound)
    return ArenaPlan({x: offset for block, offset in zip(blocks, offsets, strict=True) for x in block.ids}, size)


def _blocks(method: Method) -> list[_Block]:
    blocks: dict[int, _Block] = {}
    for life in lifetimes.passing(method):
        overwritten = _overwritten(life)
        if overwritten and overwritten.base in blocks:
            blocks[life.tensor.base] = block = blocks[overwritten.base]
            block.life.end = max(block.life.end, life.end)
        else:
            blocks[life.tensor.base] = _Block(life.size, life=life)
    operands = (x for call in method.instructions for x in (*call.reads, *call.writes))
    for tensor in (*method.inputs, *method.state, *operands, *method.outputs):
        if tensor.base in blocks:
            blocks[tensor.base].ids += [tensor.id, tensor.base]
    return list({id(block): block for block in blocks.values()}.values())


def _overwritten(life: Life) -> Tensor | None:
    if not (life.writer and life.writer.is_in_place):
        return None
    operands = (*life.writer.reads, *life.writer.writes)
    place = life.tensor.arena, life.tensor.offset
    return next((x for x in operands if (x.arena, x.offset) == place and x.base != life.tensor.base), None)


def _keep_clear_of_scratch(block: _Block, method: Method) -> None:
    life = block.life
    if life.tensor in method.state:  # loading writes it, and then uses the temporary allocator
        block.barred.append((0, aligned(max(x.temporary for x in method.allocators.values()), CACHE_LINE)))
    for call in method.instructions[max(life.start, 0) : life.end + 1]:
        if call.delegate is None or life.start < call.index < life.end:
            block.barred.append((0, aligned(method.temporary_bytes(call), CACHE_LINE)))
            continue
        delegate = method.delegates[call.delegate]
        tensors, slots = (call.writes, delegate.outputs) if life.start == call.index else (call.reads, delegate.inputs)
        for tensor, slot in zip(tensors, slots or (), strict=True):
            span = slot.offset or 0, (slot.offset or 0) + tensor.bytes
            (block.slots if tensor.id in block.ids else block.barred).append(span)


def overlay(plan: Any, method: Method) -> None:
    """Places a method's tensors for an arena that starts where the NPU's scratch does."""
    if why := obstacle(method):
        hint = "remove firmware.overlay"
        raise UsageError(f"this program cannot have an overlay: {why}", hint=hint, key=("firmware", "overlay"))
    place(method, overlay=True).apply(plan)
    if len(method.arenas) > PERSISTENT_ARENA:  # that one follows the first, and has to lie beyond the scratch
        temporary = aligned(max(x.temporary for x in method.allocators.values()), CACHE_LINE)
        plan.non_const_buffer_sizes[1] = max(plan.non_const_buffer_sizes[1], temporary)
