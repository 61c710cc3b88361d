"""Reads facts about a program, from its bytes alone."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type

from qpipe.cache.keys import digest
from qpipe.facts.program import Delegate, Instruction, Method, ProgramFacts, Tensor
from qpipe.worker.ir import graphs
from qpipe.worker.pte import aliases, allocators, kernels, support
from qpipe.worker.pte.file import Pte
from qpipe.worker.pte.support import Payload


def describe(pte: Pte) -> ProgramFacts:
    delegates = map(_delegate, pte.payloads())
    methods, constants = [], {}
    for plan in pte.program.execution_plan:
        reader = MethodReader(pte, plan, [next(delegates) for _ in plan.delegates])
        results = [reader.value(index) for index in plan.outputs]
        if not plan.inputs and len(results) == 1 and isinstance(results[0], int | float):
            constants[plan.name] = results[0]
        else:
            methods.append(reader.method())
    facts = ProgramFacts(
        sha256=digest(pte.data), bytes=len(pte.data), methods=methods, constants=constants, without_kernel=[]
    )
    return facts.model_copy(update={"without_kernel": [op for op in facts.operators if op not in kernels.on_device()]})


def _delegate(payload: Payload) -> Delegate:
    hooks = support.for_delegate(payload.id)
    known = Delegate(backend=payload.id, bytes=len(payload.blob), options=payload.options)
    try:
        signature = hooks.read(payload.blob)
    except Exception as error:
        return known.model_copy(update={"unreadable": f"{type(error).__name__}: {error}"})
    said = vars(signature) if signature else {}
    return known.model_copy(update=said | {"estimate": hooks.estimate(payload)})


def _tensors(value: object) -> list[Tensor]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, Tensor)]


class MethodReader:
    def __init__(self, pte: Pte, plan: Any, delegates: list[Delegate]) -> None:
        self.pte, self.plan, self.delegates = pte, plan, delegates
        self.calls = [instruction.instr_args for chain in plan.chains for instruction in chain.instructions]
        self._aliases = aliases.of(plan)
        self.tensors = {
            index: self._tensor(index, value.val)
            for index, value in enumerate(plan.values)
            if isinstance(value.val, schema.Tensor) and index not in self._aliases
        }
        self._find_views()

    @staticmethod
    def _tensor(index: int, tensor: Any) -> Tensor:
        place, external = tensor.allocation_info, tensor.extra_tensor_info and tensor.extra_tensor_info.location
        if sorted(tensor.dim_order) != list(range(len(tensor.sizes))) or min(tensor.sizes, default=0) < 0:
            raise ValueError(f"tensor {index} has the shape {list(tensor.sizes)} in dim order {list(tensor.dim_order)}")
        return Tensor(
            id=index,
            dtype=graphs.dtype_name(get_scalar_type(tensor.scalar_type)),
            shape=list(tensor.sizes),
            dim_order=list(tensor.dim_order),
            arena=place.memory_id if place else None,
            offset=place.memory_offset if place else 0,
            has_data=bool(tensor.data_buffer_idx or external),
            varies=tensor.shape_dynamism != schema.TensorShapeDynamism.STATIC,
        )

    def _find_views(self) -> None:
        """A static view has no instruction. It is a later tensor in the same bytes, which nothing writes."""
        written = {*self.plan.inputs, *(x.id for instruction in self._instructions() for x in instruction.writes)}
        owners: dict[tuple[int, int, int, str], int] = {}
        for index, tensor in self.tensors.items():
            if tensor.arena is not None:
                place = tensor.arena, tensor.offset, tensor.bytes, tensor.dtype
                if index in written or place not in owners:
                    owners[place] = index
                else:
                    self.tensors[index] = tensor.model_copy(update={"view_of": owners[place]})
        # Where sizes vary, a view has an instruction, which points it at its source.
        for instruction in self._instructions():
            if instruction.name == "et_view" and instruction.reads and instruction.writes:
                source, view = instruction.reads[0], instruction.writes[0]
                place_of = {"view_of": source.base, "arena": source.arena, "offset": source.offset}
                self.tensors[view.id] = view.model_copy(update=place_of)

    def value(self, index: int) -> Any:
        value = self.plan.values[index].val
        match value:
            case schema.Tensor() if index in self._aliases:
                turned = {"shape": list(value.sizes), "dim_order": list(value.dim_order)}
                return self.tensors[self._aliases[index]].model_copy(update=turned)
            case schema.Tensor():
                return self.tensors[index]
            case schema.IntList() | schema.TensorList() | schema.OptionalTensorList():
                return [self.value(item) if item >= 0 else None for item in value.items]
            case schema.Double():
                return float(value.double_val)
        return next(iter(vars(value).values()), None)

    def method(self) -> Method:
        instructions = [
            instruction.model_copy(update={"method": self.plan.name}) for instruction in self._instructions()
        ]
        inputs = _tensors(list(map(self.value, self.plan.inputs)))
        defined, state = {tensor.id for tensor in inputs}, dict[int, Tensor]()
        for instruction in instructions:
            unwritten = [x.base for x in instruction.reads if x.arena is not None and x.bytes and x.base not in defined]
            initialized = [x.base for x in instruction.writes if x.arena is not None and x.has_data]
            state |= {index: self.tensors[index] for index in (*unwritten, *initialized)}
            defined |= {tensor.id for tensor in instruction.writes}
        outputs = _tensors(list(map(self.value, self.plan.outputs)))
        state |= {x.id: x for x in outputs if x.arena is not None and x.has_data}
        return Method(
            name=self.plan.name,
            inputs=inputs,
            outputs=outputs,
            state=list(state.values()),
            instructions=instructions,
            delegates=self.delegates,
            arenas=[0, *self.plan.non_const_buffer_sizes[1:]],
            allocators={bits: allocators.measure(self.plan, instructions, self.delegates, bits) for bits in (32, 64)},
            branches=any(isinstance(call, schema.JumpFalseCall) for call in self.calls),
        )

    def _instructions(self) -> Iterator[Instruction]:
        seen = max(self.plan.inputs, default=-1)
        for index, call in enumerate(self.calls):
            if isinstance(call, schema.KernelCall):
                instruction = self._kernel(index, call)
                library = support.for_kernel(instruction.op)
                yield (
                    library.describe(instruction, lambda x: self.array(x).astype(np.int64)) if library else instruction
                )
            elif isinstance(call, schema.DelegateCall):
                yield self._delegate(index, call, seen)
            elif isinstance(call, schema.MoveCall):
                reads, writes = _tensors(self.value(call.move_from)), _tensors(self.value(call.move_to))
                yield Instruction(index=index, op="move", reads=reads, writes=writes)
            else:
                yield Instruction(index=index, op=type(call).__name__.removesuffix("Call").lower(), reads=[], writes=[])
            seen = max([seen, *getattr(call, "args", ())])

    def _delegate(self, index: int, call: Any, seen: int) -> Instruction:
        delegate, values = self.delegates[call.delegate_index], list(map(self.value, call.args))
        # Nothing in the program marks where the results begin. If the blob does not say, they are what is new.
        count = len(delegate.outputs or ()) or sum(value > seen for value in call.args[1:]) or 1
        reads, writes = _tensors(values[:-count]), _tensors(values[-count:])
        return Instruction(index=index, op=delegate.backend, delegate=call.delegate_index, reads=reads, writes=writes)

    def _kernel(self, index: int, call: Any) -> Instruction:
        operator = self.plan.operators[call.op_index]
        op = ".".join(filter(None, (operator.name, operator.overload)))
        values = list(map(self.value, call.args))
        bound = None if op.startswith("executorch_prim::") else kernels.bind(op, values)
        if bound is None or not kernels.has_its_types(op, bound):
            writes = _tensors(values[-1]) if values else []
            reads = [tensor for value in values[:-1] for tensor in _tensors(value) if tensor not in writes]
            return Instruction(index=index, op=op, reads=reads, writes=writes)
        written = kernels.written(op)
        tensors = {name: value for name, value in bound.items() if isinstance(value, Tensor)}
        options = {name: value for name, value in bound.items() if not _tensors(value)}
        # Only the kernel sees an alias. To the rest of the program, the call uses the tensor behind it.
        used = [(name, self.tensors[x.id]) for name, value in bound.items() for x in _tensors(value)]
        return Instruction(
            index=index,
            op=op,
            reads=[tensor for name, tensor in used if name not in written],
            writes=[tensor for name, tensor in used if name in written],
            tensors=tensors,
            options=options,
        )

    def arguments(self, instruction: Instruction) -> dict[str, Any] | None:
        """Names all arguments of a kernel's call, if its signature is known."""
        if not isinstance(call := self.calls[instruction.index], schema.KernelCall) or instruction.is_primitive:
            return None
        return kernels.bind(instruction.op, list(map(self.value, call.args)))

    def array(self, tensor: Tensor) -> Any:
        """Gives the values of a constant, or the initial ones of state."""
        data = self.pte.constant(self.plan.values[tensor.id].val)
        return np.frombuffer(data, tensor.dtype, tensor.elements).reshape(tensor.shape)
