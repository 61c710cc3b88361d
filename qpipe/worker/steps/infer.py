"""Run a finished build on the user's inputs."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from qpipe.errors import StageError, UsageError
from qpipe.facts import Port
from qpipe.facts.numerics import InferenceFacts
from qpipe.jobs import OUTPUTS, Infer
from qpipe.spec.sections import DataSpec, Preprocess
from qpipe.worker.frontend.data import readers
from qpipe.worker.frontend.data.query import Query
from qpipe.worker.frontend.data.records import Array, as_tensor
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.ir import eager
from qpipe.worker.pte.support import CannotRun, Failed
from qpipe.worker.quantize import interface
from qpipe.worker.runtime import execution
from qpipe.worker.runtime.program import Program

_FURTHEST_PIXEL = 1024


def run(job: Infer, out: Path) -> InferenceFacts:
    signature = job.signature
    program = Program(job.pte, job.graphs, job.shim, job.vulkan, methods=signature.methods)
    samples = Series.write(out / "inputs", _samples(job, job.data) if job.data else [()])
    try:
        if reason := program.unproven():
            raise CannotRun(reason)
        raw = execution.outputs(program, samples, signature)
        decoded = raw if job.raw else (interface.decode(x, signature.outputs) for x in raw)
        results = Series.write(out / "outputs", decoded)
    except CannotRun as reason:
        raise UsageError(f"cannot run {job.pte.name}: {reason}", hint="build it again") from None
    except Failed as failure:
        raise StageError(f"the program does not run: {failure}") from None
    arrays: dict[str, Any] = {}
    for place, port in enumerate(signature.outputs):
        own = results.select(places=[place])
        if results.varies(place):
            arrays |= {f"{port.name}/{index}": x.numpy() for index, (x,) in enumerate(own)}
        else:
            arrays[port.name] = own.stacked(len(own))[0].numpy()
    np.savez(out / OUTPUTS, **arrays)
    return InferenceFacts(engines=program.engines, samples=len(samples))


def _samples(job: Infer, data: DataSpec) -> Iterator[eager.Sample]:
    ports, fed = job.signature.inputs, {port.feeds for port in job.signature.outputs}
    query = Query(data, list(map(_as_read, ports)), ("data",), job.has_state)
    for record in readers.with_optional(query, fed, job.preprocess or _for_bytes(ports), 0):
        yield eager.cued(map(_tensor, record.arrays, ports), eager.RESTART if record.starts else 0)


def _as_read(port: Port) -> Port:
    """As the model has it."""
    ordered = port.with_axis_moved(-1, 1) if port.layout else port
    return ordered.model_copy(update={"dtype": "float32" if port.scale else port.dtype})


def _for_bytes(ports: list[Port]) -> Preprocess | None:
    """A scale of 1 is for pixels from 0 to 255."""
    return Preprocess(std=[1 / 255]) if all(port.scale == 1 and not port.mean for port in ports) else None


def _tensor(array: Array, port: Port) -> torch.Tensor:
    """Data of the input's own integer type is taken as codes, and any other as the model's values."""
    if port.scale and array.dtype == port.dtype:
        fits_either_order = port.layout and port.shape == port.model_shape
        return as_tensor(np.moveaxis(array, -1, 1) if fits_either_order else array, port)
    values = as_tensor(array, _as_read(port))
    if not port.mean:
        return values
    gain, offset = interface.pixel_map(port)
    if array.dtype.kind != "f":
        return (values - offset) / gain
    if (values * gain + offset - 127.5).abs().max() > _FURTHEST_PIXEL:
        hint = "give pixels as uint8, or values as the model takes them"
        raise UsageError(
            f'the data for "{port.name}" is float, and far outside what normalised pixels can be', hint=hint
        )
    return values
