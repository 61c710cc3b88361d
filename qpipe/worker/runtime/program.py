"""Load a .pte into the runtime, with whatever it needs that the wheel lacks."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from executorch.exir.tensor import get_scalar_type
from executorch.runtime import Runtime
from torch import Tensor

from qpipe.host import shim, vulkan
from qpipe.jobs import Artifact
from qpipe.npu import Interpreter
from qpipe.npu.blob import Blob
from qpipe.worker.backends.cortex_m import emulation
from qpipe.worker.backends.ethos_u import delegate as ethos_u
from qpipe.worker.backends.tosa import delegate as tosa
from qpipe.worker.backends.vgf.lowering import Vgf
from qpipe.worker.pte import kernels
from qpipe.worker.pte.file import Pte
from qpipe.worker.runtime.bridge import Bridge, Handler

_VGF_STAND_IN = "VgfThroughTosa"


class CannotRun(Exception):
    """The host lacks something. That says nothing about the program."""


class Program:
    """`graphs` is the folder with the TOSA graph of each VGF delegate, which runs in its place without Vulkan."""

    def __init__(self, path: Path, graphs: Path | None, shim: Artifact | None, native_vgf: bool) -> None:
        self.pte, self.graphs, self.shim, self.native_vgf = Pte(path.read_bytes()), graphs, shim, native_vgf
        plans = self.pte.program.execution_plan
        self.plan = next((plan for plan in plans if plan.name == "forward"), plans[0])
        self.backends = {delegate.id for delegate in self.pte.delegates}
        self.kernels = sorted(
            {f"{op.name}.{op.overload}" for op in self.plan.operators if op.name.startswith("cortex_m::")}
        )
        self.bridge: Bridge | None = None

    @property
    def engines(self) -> list[str]:
        """What computes the outputs, for the report."""
        vgf = "VGF on Vulkan, through Arm's emulation layer"
        stand_ins = {
            "EthosUBackend": "qpipe's interpreter for the Ethos-U command streams",
            "TOSABackend": "the TOSA reference model for TOSA delegates",
            "VgfBackend": vgf if self.native_vgf else "the TOSA reference model for VGF delegates (no Vulkan driver)",
            "XnnpackBackend": "XNNPACK",
        }
        references = ["Python references for CMSIS-NN kernels"] * bool(self.kernels)
        return ["the ExecuTorch runtime", *references, *(stand_ins.get(name, name) for name in sorted(self.backends))]

    def graph(self, index: int) -> bytes:
        if not (self.graphs and (self.graphs / f"{index}.tosa").is_file()):
            backend = self.pte.delegates[index].id
            raise CannotRun(
                f"this machine cannot run {backend} blobs, and delegates/{index}.tosa is not beside the file"
            )
        return (self.graphs / f"{index}.tosa").read_bytes()

    def unproven(self) -> str | None:
        """Compile each VGF graph again, to show that it is the one behind its blob."""
        for index, delegate in enumerate(self.pte.delegates):
            if delegate.id == Vgf.delegate and self.graphs:
                compiled = Vgf.compile(self.graph(index), self.pte.options(delegate), self.graphs)
                if compiled.blob != self.pte.payload(delegate):
                    return f"delegates/{index}.tosa does not compile to the blob of delegate {index}"
        return None

    @functools.cached_property
    def interpreters(self) -> dict[bytes, Interpreter]:
        blobs = dict.fromkeys(self.pte.payload(x) for x in self.pte.delegates if x.id == "EthosUBackend")
        return {blob: Interpreter(Blob.read(blob, self.pte.named_data)) for blob in blobs}

    def handlers(self) -> dict[str, Handler]:
        handlers: dict[str, Handler] = {op: functools.partial(_kernel, op) for op in self.kernels}
        if "TOSABackend" in self.backends:
            handlers["TOSABackend"] = tosa.call
        if "EthosUBackend" in self.backends:
            handlers["EthosUBackend"] = lambda blob, values: ethos_u.call(self.interpreters[blob], values)
        if "VgfBackend" in self.backends and not self.native_vgf:
            graphs = {
                self.pte.payload(delegate): self.graph(index)
                for index, delegate in enumerate(self.pte.delegates)
                if delegate.id == Vgf.delegate
            }
            handlers[_VGF_STAND_IN] = lambda blob, values: tosa.call(graphs[blob], values)
        return handlers

    def require_host_support(self) -> None:
        known = {*self.handlers(), *Runtime.get().backend_registry.registered_backend_names}
        missing = sorted(self.backends - known) + [op for op in self.kernels if not kernels.operator(op)]
        if missing:
            raise CannotRun(f"this machine has nothing to run {missing[0]} with")

    def load(self, handlers: dict[str, Handler] | None = None) -> None:
        handlers = handlers or self.handlers()
        if handlers:
            if not self.shim:
                raise CannotRun("running it needs a C++ compiler")
            self.bridge = Bridge(self.shim.folder / shim.LIBRARY)
            for name, handler in handlers.items():
                self.bridge.register(name, handler)
        data = self.pte.data
        if _VGF_STAND_IN in handlers:  # the wheel's own VGF backend cannot be unregistered
            data = self.pte.with_backend_renamed("VgfBackend", _VGF_STAND_IN)
        elif "VgfBackend" in self.backends:
            os.environ.update(vulkan.environment())
        self._program = Runtime.get().load_program(data)
        self._method = self._program.load_method(self.plan.name)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        declared = [self.plan.values[index].val for index in self.plan.inputs]
        try:
            results = self._method.execute([_laid_out(*pair) for pair in zip(inputs, declared, strict=True)])
        except RuntimeError as error:
            raise ((self.bridge and self.bridge.error) or error) from None
        return [result for result in results if isinstance(result, Tensor)]


def _kernel(op: str, _: bytes, values: list[Any]) -> None:
    emulation.call(op, values)


def _laid_out(tensor: Tensor, declared: Any) -> Tensor:
    result = torch.empty_permuted(
        list(declared.sizes), list(declared.dim_order), dtype=get_scalar_type(declared.scalar_type)
    )
    return result.copy_(tensor)
