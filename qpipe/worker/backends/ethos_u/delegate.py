"""Reads an Ethos-U delegate, and runs its command stream on the interpreter."""

import functools
from dataclasses import asdict
from pathlib import Path

from torch import Tensor

from qpipe.facts.program import Slot, StreamCheck
from qpipe.jobs import Probe
from qpipe.targets.ethos_u import accelerator
from qpipe.worker.backends.ethos_u import audit, probing
from qpipe.worker.backends.ethos_u.driver import EthosUDriver
from qpipe.worker.backends.ethos_u.interpreter import Interpreter, StreamError
from qpipe.worker.backends.ethos_u.interpreter.blob import Blob, unwrap
from qpipe.worker.backends.ethos_u.vela import allocations
from qpipe.worker.backends.ethos_u.vela.compiler import Vela
from qpipe.worker.backends.tosa.delegate import memory
from qpipe.worker.backends.tosa.graph import Block, Graph
from qpipe.worker.pte.support import DelegateSupport, DriverJob, Failed, Payload, Runner, ScratchUse, Signature

_ACTIVATIONS = ("Clamp", "LUT")


class CommandStreams(DelegateSupport):
    def engine(self, native: bool) -> str:
        return EthosUDriver.engine

    def read(self, blob: bytes) -> Signature:
        parts = Blob.read(blob)
        inputs, outputs = ([Slot(is_float=False, **asdict(x)) for x in side] for side in (parts.inputs, parts.outputs))
        if parts.driver_payload is None:
            return Signature(inputs, outputs, parts.scratch_bytes)
        configuration, _ = unwrap(parts.driver_payload)
        return Signature(
            inputs, outputs, parts.scratch_bytes, accelerator(configuration >> 28, 1 << (configuration & 0xF))
        )

    def runner(self, payload: Payload) -> Runner:
        try:
            return functools.partial(_call, Interpreter(Blob.read(payload.blob, dict(payload.named_data))))
        except StreamError as error:
            raise Failed(str(error)) from None

    def cycles_by_tensor(self, payload: Payload) -> list[tuple[str, int]]:
        assert payload.folder
        block = Graph.read(payload.graph()).main
        operations = Vela.of(payload.options, payload.folder).operations(payload.graph())
        return [
            (name if kind in _ACTIVATIONS else _worked_on(block, name), cycles) for kind, name, cycles in operations
        ]

    def scratch(self, payload: Payload) -> dict[str, list[ScratchUse]]:
        assert payload.folder
        listing = Vela.of(payload.options, payload.folder).allocations(payload.graph())
        return allocations.read(listing, Graph.read(payload.graph()).main.inputs)

    def probe(self, job: Probe, out: Path) -> None:
        probing.probe(job, out)

    def driver_job(self, payload: Payload) -> DriverJob:
        blob = Blob.read(payload.blob, dict(payload.named_data))
        assert blob.driver_payload and blob.constants is not None
        inputs, outputs = ([slot.offset for slot in side] for side in (blob.inputs, blob.outputs))
        return DriverJob(blob.driver_payload, blob.constants, blob.scratch_bytes, inputs, outputs)

    def driver(self) -> EthosUDriver:
        return EthosUDriver()

    def check_stream(self, payload: Payload) -> StreamCheck:
        return audit.check(payload)


def _worked_on(block: Block, name: str) -> str:
    """Vela names an operation after the last activation that it has fused into it."""
    maker = block.producers.get(name)
    if maker and maker.op in ("CLAMP", "TABLE") and len(block.readers(maker.inputs[0])) == 1:
        return _worked_on(block, maker.inputs[0]) if maker.inputs[0] in block.producers else name
    return name


def _call(interpreter: Interpreter, values: list[Tensor]) -> None:
    blob, memories = interpreter.blob, list(map(memory, values))
    given, declared = [x.size for x in memories], [slot.bytes for slot in (*blob.inputs, *blob.outputs)]
    if given != declared:
        raise ValueError(f"a delegate gets tensors of {given} bytes, and its blob has {declared}")
    results = interpreter.run([x[None] for x in memories[: len(blob.inputs)]])
    for output, (result,) in zip(memories[len(blob.inputs) :], results, strict=True):
        output[:] = result
