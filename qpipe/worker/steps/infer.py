"""Run a finished build on the user's inputs."""

from pathlib import Path

import numpy as np
import torch

from qpipe.errors import StageError, UsageError
from qpipe.facts.numerics import InferenceFacts
from qpipe.jobs import OUTPUTS, Infer
from qpipe.worker.frontend.data import readers
from qpipe.worker.frontend.data.query import Query
from qpipe.worker.frontend.data.records import Record, as_tensor
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.pte.support import CannotRun, Failed
from qpipe.worker.quantize import interface
from qpipe.worker.runtime import execution
from qpipe.worker.runtime.program import Program


def run(job: Infer, out: Path) -> InferenceFacts:
    program = Program(job.pte, job.graphs, job.shim, job.vulkan)

    def tensors(record: Record) -> list[torch.Tensor]:
        """Real values are quantized on the way in. Data of the input's own integer type is taken as codes."""
        real = {"dtype": "float32"}
        return [
            as_tensor(array, port.model_copy(update=real) if port.scale and array.dtype != port.dtype else port)
            for array, port in zip(record.arrays, job.inputs, strict=True)
        ]

    found = readers.records(Query(job.data, job.inputs, ("data",)), job.preprocess, 0)
    samples = Series.write(out / "inputs", map(tensors, found))
    try:
        if reason := program.unproven():
            raise CannotRun(reason)
        raw = execution.outputs(program, samples, job.inputs)
        results = Series.write(out / "outputs", raw if job.raw else (interface.decode(x, job.outputs) for x in raw))
    except CannotRun as reason:
        raise UsageError(f"cannot run {job.pte.name}: {reason}", hint="build it again") from None
    except Failed as failure:
        raise StageError(f"the program does not run: {failure}") from None
    arrays = {port.name: x.numpy() for port, x in zip(job.outputs, results.stacked(len(results)), strict=True)}
    np.savez(out / OUTPUTS, **arrays)
    return InferenceFacts(engines=program.engines, samples=len(samples))
