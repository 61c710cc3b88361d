"""Loads a .pte into the runtime, with whatever it needs that the wheel lacks."""

import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type
from executorch.runtime import Runtime
from torch import Tensor

from qpipe import targets
from qpipe.facts import FORWARD
from qpipe.facts.program import Instruction, Method
from qpipe.host import shim
from qpipe.jobs import Artifact
from qpipe.worker.pte import contents, kernels, support
from qpipe.worker.pte.file import Pte
from qpipe.worker.pte.support import CannotRun, Runner
from qpipe.worker.runtime.bridge import Bridge, Handler
from qpipe.worker.runtime.executable import Executable, Watcher
from qpipe.worker.runtime.overlay import overlaid


class Program(Executable):
    """A program runs each delegate and kernel that the runtime lacks through that one's support class.

    `graphs` is the build's delegates/. Only `methods` are loaded, and by default only the main one.
    """

    def __init__(
        self,
        path: Path,
        graphs: Path | None,
        shim: Artifact | None,
        native: bool,
        *,
        overlay: bool = False,
        methods: list[str] | None = None,
    ) -> None:
        self.pte, self.shim, self.overlay = Pte(path.read_bytes()), shim, overlay
        plans = self.pte.program.execution_plan
        self._plans = {plan.name: plan for plan in plans}
        self.methods = methods or [FORWARD if FORWARD in self._plans else plans[0].name]
        self._running = self.methods[0]
        self.payloads = self.pte.payloads(graphs)
        self.backends = sorted({payload.id for payload in self.payloads})
        self.kinds = list(map(targets.delegate_kind, self.backends))
        emulated = (kind for kind in self.kinds if kind.runs_in == "emulation" and not (native and kind.driver))
        self.emulated = [kind.id for kind in emulated if kind.support]
        operators = sorted({f"{op.name}.{op.overload}" for name in self.methods for op in self._plans[name].operators})
        self.kernels = {op: library for op in operators if (library := support.for_kernel(op))}
        self.bridge: Bridge | None = None
        self._watched: dict[str, list[Instruction]] = {}
        self._pending: Iterator[Instruction] = iter(())

    @property
    def engines(self) -> list[str]:
        libraries = dict.fromkeys(library.engine for library in self.kernels.values())
        delegates = (support.for_delegate(id).engine(native=id not in self.emulated) or id for id in self.backends)
        return ["the ExecuTorch runtime", *libraries, *delegates, *(["the overlay"] if self.overlay else [])]

    @property
    def has_state(self) -> bool:
        return any(method.state for method in contents.describe(self.pte).methods)

    @property
    def error(self) -> Exception | None:
        return self.bridge.error if self.bridge else None

    def unproven(self) -> str | None:
        return next(filter(None, (support.for_delegate(x.id).unproven(x) for x in self.payloads)), None)

    @functools.cached_property
    def _runners(self) -> dict[tuple[str, bytes], Runner]:
        distinct = {(x.id, x.blob): x for x in self.payloads if x.id in self.emulated}
        return {key: support.for_delegate(x.id).runner(x) for key, x in distinct.items()}

    def handlers(self) -> dict[str, Handler]:
        """Maps each kernel's name and each delegate's id to its handler."""

        def kernel(op: str) -> Handler:
            return lambda _, values: self.kernels[op].call(op, values)

        def delegate(id: str) -> Handler:
            def call(blob: bytes, values: list[Any]) -> None:
                self._runners[id, blob](values)

            return self._overlaid(call) if self.overlay else call

        return {op: kernel(op) for op in self.kernels} | {id: delegate(id) for id in self.emulated}

    def _overlaid(self, handler: Handler) -> Handler:
        each = {x.name: overlaid(handler, x) for x in contents.describe(self.pte).methods if x.delegates}
        return lambda blob, values: each[self._running](blob, values)

    def prepare(self) -> None:
        missing = [id for id in self.backends if id not in (*self.emulated, *_in_the_runtime())]
        missing += [op for op in self.kernels if not kernels.operator(op)]
        if missing:
            raise CannotRun(f"this machine has nothing to run {missing[0]} with")
        _ = self._runners

    def load(self, handlers: dict[str, Handler] | None = None) -> None:
        handlers, data = dict(handlers or self.handlers()), self.pte.data
        # The runtime's own backends cannot be unregistered, so an emulation of one goes by another name.
        if renamed := {id: f"Emulated{id}" for id in _in_the_runtime() if id in handlers}:
            data = self.pte.with_backends_renamed(renamed)
        if handlers:
            if not self.shim:
                raise CannotRun("running the program needs a C++ compiler")
            self.bridge = Bridge(self.shim.folder / shim.LIBRARY)
            for name, handler in handlers.items():
                self.bridge.register(renamed.get(name, name), handler)
        for kind in self.kinds:
            if kind.driver and kind.id not in handlers:
                os.environ.update(kind.driver.environment())
        self._loaded = data
        self.restart()

    def load_watched(self, methods: Sequence[Method], watcher: Watcher) -> None:
        """The watcher sees the kernels and delegates that the host emulates, in methods that do not branch."""

        def watched(handler: Handler) -> Handler:
            def call(blob: bytes, values: list[Any]) -> None:
                handler(blob, values)
                if instruction := next(self._pending, None):
                    watcher(instruction, values)

            return call

        handlers = self.handlers()
        self._watched = {x.name: [y for y in x.instructions if y.op in handlers] for x in methods if not x.branches}
        self.load({name: watched(handler) for name, handler in handlers.items()})

    def restart(self) -> None:
        """Loads all methods before any runs, since loading is what gives state its initial value."""
        self._program = Runtime.get().load_program(self._loaded)
        self._methods = {name: self._program.load_method(name) for name in self.methods}

    def call(self, method: str, inputs: Sequence[Tensor]) -> list[Tensor]:
        plan, self._running = self._plans[method], method
        self._pending = iter(self._watched.get(method, ()))
        declared = [plan.values[index].val for index in plan.inputs]
        try:
            results = self._methods[method].execute([_laid_out(*pair) for pair in zip(inputs, declared, strict=True)])
        except RuntimeError as error:
            raise self.error or error from None
        return [result for result in results if isinstance(result, Tensor)]


def _in_the_runtime() -> list[str]:
    return list(Runtime.get().backend_registry.registered_backend_names)


def _laid_out(tensor: Tensor, declared: Any) -> Tensor:
    shape = declared.sizes if declared.shape_dynamism == schema.TensorShapeDynamism.STATIC else tensor.shape
    result = torch.empty_permuted(list(shape), list(declared.dim_order), dtype=get_scalar_type(declared.scalar_type))
    return result.copy_(tensor)
