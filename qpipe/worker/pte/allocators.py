"""Counts what the runtime takes from its two allocators to load and run a method.

This follows `Method::init` request by request, in its order, since padding depends on the order. Tests compare the
sizes with the wheel's headers, and the totals with its runtime.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from executorch.exir import schema

from qpipe import targets
from qpipe.facts.program import Allocators, Delegate, Instruction

_DIMENSION_LIMIT = 16


class Type(NamedTuple):
    size: int
    alignment: int

    def array(self, count: int) -> "Type":
        return Type(self.size * count, self.alignment)


class Types:
    """Describes the runtime's C++ types, where a pointer has so many bytes."""

    def __init__(self, word: int) -> None:
        self.byte, self.int32, self.int64, self.pointer = Type(1, 1), Type(4, 4), Type(8, 8), Type(word, word)
        self.value = Type(16, 8)
        # No header has this one. It is measured at 64 bits, and at 32 only its two known pointers are taken to shrink.
        self.delegate = Type(64 + 2 * word, 8)
        self.span = self.optional_tensor = self.pointer.array(2)
        self.boxed_list = self.compile_spec = self.tensor_meta = self.pointer.array(3)
        self.chain = self.pointer.array(4)
        self.tensor_impl = self.pointer.array(8)


def measure(plan: Any, instructions: list[Instruction], delegates: list[Delegate], bits: int) -> Allocators:
    """Assumes that the allocators start on a multiple of 16."""
    types, end = Types(bits // 8), 0
    for size, alignment in _method_requests(plan, types):
        end += -end % alignment + size
    # The temporary allocator is emptied after each instruction, and after looking up each kernel.
    running = max([0, *(x.temporary_bytes for x in instructions), *(x.scratch_bytes for x in delegates)])
    calls = (instruction.instr_args for chain in plan.chains for instruction in chain.instructions)
    arguments = max((len(call.args) for call in calls if isinstance(call, schema.KernelCall)), default=0)
    rank = max((len(value.val.sizes) for value in plan.values if isinstance(value.val, schema.Tensor)), default=0)
    return Allocators(
        method=end,
        temporary=max(running, arguments * (types.tensor_meta.size + rank)),
        announced=max(running, arguments * (types.tensor_meta.size + _DIMENSION_LIMIT)),
    )


def _method_requests(plan: Any, types: Types) -> Iterator[Type]:
    yield types.value.array(len(plan.values))
    yield types.byte.array(len(plan.inputs))
    for value in plan.values:
        yield from _value_requests(value.val, types)
    yield types.delegate.array(len(plan.delegates))
    for delegate in plan.delegates:
        yield types.compile_spec.array(len(delegate.compile_specs))
        yield Type(targets.delegate_kind(delegate.id).handle_bytes, 8)
    yield types.chain.array(len(plan.chains))
    for chain in plan.chains:
        yield types.pointer.array(len(chain.instructions))
        yield types.span.array(len(chain.instructions))
        for instruction in chain.instructions:
            yield types.pointer.array(len(getattr(instruction.instr_args, "args", ())))


def _value_requests(value: Any, types: Types) -> Iterator[Type]:
    match value:
        case schema.Tensor():
            rank = len(value.sizes)
            if value.shape_dynamism != schema.TensorShapeDynamism.STATIC:
                yield from (types.int32.array(rank), types.byte.array(rank))
            yield from (types.int32.array(rank), types.tensor_impl)
        case schema.IntList():
            yield from (types.pointer.array(len(value.items)), types.int64.array(len(value.items)), types.boxed_list)
        case schema.TensorList():
            yield from (types.pointer.array(2 * len(value.items)), types.boxed_list)
        case schema.OptionalTensorList():
            count = len(value.items)
            yield from (types.pointer.array(count), types.optional_tensor.array(count), types.boxed_list)
        case schema.BoolList() | schema.DoubleList() | schema.String():
            yield types.span
