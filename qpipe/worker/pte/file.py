"""Opens a .pte as ExecuTorch's own schema objects."""

import copy
from pathlib import Path
from typing import Any

from executorch.exir import schema
from executorch.exir.backend.compile_spec_schema import CompileSpec

from qpipe.worker.pte.support import Payload
from qpipe.worker.toolchain import private


class Pte:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self._file = private.pte_format().deserialize_pte_binary(data)
        self.program = self._file.program
        self.delegates = _delegates(self.program)

    def payload(self, delegate: Any) -> bytes:
        return bytes(self.program.backend_delegate_data[delegate.processed.index].data)

    def payloads(self, folder: Path | None = None) -> list[Payload]:
        """Lists the delegates of all methods. `folder` is the build's delegates/."""
        store = self._file.named_data
        named = {key: bytes(store.buffers[x.buffer_index]) for key, x in store.pte_data.items()} if store else {}
        return [Payload(x.id, at, self.payload(x), _options(x), named, folder) for at, x in enumerate(self.delegates)]

    def constant(self, tensor: Any) -> bytes:
        buffers = self._file.mutable_data if tensor.allocation_info else self.program.constant_buffer
        return bytes(buffers[tensor.data_buffer_idx].storage)

    def plan(self, method: str) -> Any:
        return next(plan for plan in self.program.execution_plan if plan.name == method)

    def with_payloads(self, blobs: list[bytes], options: dict[str, str]) -> bytes:
        """Gives the bytes that the emitter would have written, had the delegates had these blobs and compile specs."""
        edited = copy.deepcopy(self._file)
        distinct = list(dict.fromkeys(blobs))
        edited.program.backend_delegate_data = [schema.BackendDelegateInlineData(blob) for blob in distinct]
        for delegate, blob in zip(_delegates(edited.program), blobs, strict=True):
            delegate.processed.index = distinct.index(blob)
            delegate.compile_specs = [
                CompileSpec(spec.key, options[spec.key].encode()) if spec.key in options else spec
                for spec in delegate.compile_specs
            ]
        return bytes(private.pte_format().serialize_pte_binary(edited))

    def serialized(self, *, segments: bool) -> bytes:
        """Writes the file anew, with whatever has been changed in `program`."""
        return bytes(private.pte_format().serialize_pte_binary(self._file, extract_delegate_segments=segments))

    def with_backends_renamed(self, names: dict[str, str]) -> bytes:
        edited = copy.deepcopy(self._file)
        for delegate in _delegates(edited.program):
            delegate.id = names.get(delegate.id, delegate.id)
        return bytes(private.pte_format().serialize_pte_binary(edited))


def _delegates(program: Any) -> list[Any]:
    return [delegate for plan in program.execution_plan for delegate in plan.delegates]


def _options(delegate: Any) -> dict[str, str]:
    return {spec.key: bytes(spec.value).decode(errors="replace") for spec in delegate.compile_specs}
