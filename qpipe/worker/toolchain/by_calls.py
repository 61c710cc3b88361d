"""Decomposes only the calls that need it, and copies the others.

Torch runs a whole graph twice through AOTAutograd for this, though most of a quantized one is Q and DQ, which stay.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from executorch.exir.pass_base import ExportPass, ProxyValue
from executorch.exir.program._program import _get_updated_graph_signature
from torch import Tensor
from torch._export.utils import _check_valid_to_preserve, _is_cia_op
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode

from qpipe.worker.toolchain import retracing

Table = Mapping[Any, Callable[..., Any]]


class _NeedsFunctionalization(Exception):
    """The graph needs torch's functionalization after all."""


def decomposed(program: ExportedProgram, table: Table) -> ExportedProgram | None:
    """Decomposes a graph of ordinary layers. Returns None unless each write is to a result that nothing else reads."""
    graph = program.graph
    if not all(map(_writes_unseen, graph.nodes)):
        return None
    retracing.trust(node for node in graph.nodes if node.op == "call_function")
    try:
        module = _Decomposing(table)(program.graph_module).graph_module
    except _NeedsFunctionalization:
        return None
    module.graph.eliminate_dead_code()
    return ExportedProgram(
        root=module,
        graph=module.graph,
        graph_signature=_get_updated_graph_signature(program.graph_signature, module),
        state_dict=program.state_dict,
        range_constraints=program.range_constraints,
        module_call_graph=program.module_call_graph,
        example_inputs=program.example_inputs,
        constants=program.constants,
    )


def _writes_unseen(node: Node) -> bool:
    if not _writes(node.target):
        return True
    written: Any = node.args[0]
    is_new = not written.target._schema.returns[0].alias_info
    return is_new and len(written.users) == 1


def _writes(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable


class _Decomposing(ExportPass):  # type: ignore[misc]
    def __init__(self, table: Table) -> None:
        super().__init__()
        self._table = table

    def call_operator(self, op: Any, args: Any, kwargs: Any, meta: Any) -> Any:
        if _writes(op):
            op = getattr(getattr(torch.ops.aten, op._opname.removesuffix("_")), op._overloadname)
        if decomposition := self._decomposition(op):
            recording = _Recording(self, meta)
            values, named = recording.values(args), recording.values(kwargs)
            with recording:
                result = decomposition(*values, **named)
            if result is not NotImplemented:
                return recording.proxies(result)
        return super().call_operator(op, args, kwargs, meta)

    def _decomposition(self, op: Any) -> Callable[..., Any] | None:
        """Looks in the table. A composite operator whose result may alias its input is decomposed in any case."""
        if op in self._table:
            return self._table[op]
        return op.decompose if _is_cia_op(op) and not _check_valid_to_preserve(op) else None


class _Recording(TorchDispatchMode):
    """Hands the pass each call that a decomposition makes."""

    def __init__(self, owner: _Decomposing, meta: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._owner, self._meta = owner, meta
        self._known: dict[int, ProxyValue] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "prim":  # these only read a tensor's metadata
            return op(*args)
        if _writes(op):
            raise _NeedsFunctionalization
        made = self._owner.call_operator(op, self.proxies(args), self.proxies(kwargs or {}), self._meta)
        if isinstance(made, ProxyValue) and isinstance(made.data, tuple):
            made = tuple(self._owner.call_getitem(made, index, self._meta) for index in range(len(made.data)))
        return self.values(made)

    def values(self, proxies: Any) -> Any:
        def value(x: Any) -> Any:
            if not isinstance(x, ProxyValue):
                return x
            self._known[id(x.data)] = x
            return x.data

        return map_aggregate(proxies, value)

    def proxies(self, values: Any) -> Any:
        def proxy(x: Any) -> Any:
            if isinstance(x, Tensor) and id(x) not in self._known:
                raise _NeedsFunctionalization
            return self._known[id(x)] if isinstance(x, Tensor) else x

        return map_aggregate(values, proxy)
