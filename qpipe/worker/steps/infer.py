"""Runs a finished build on the user's inputs, read as the build read its own."""

import itertools
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from qpipe.errors import StageError, UsageError, listing
from qpipe.facts import Port, columns
from qpipe.facts.numerics import InferenceFacts
from qpipe.jobs import HOST_LIBRARY, OUTPUTS, Infer, SourceProgram
from qpipe.spec.sections import DataSpec, Preprocess
from qpipe.worker.frontend.data import readers, records
from qpipe.worker.frontend.data.query import Query
from qpipe.worker.frontend.data.records import Array, Record, as_tensor
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.ir import eager
from qpipe.worker.pte.support import CannotRun, Failed
from qpipe.worker.quantize import interface
from qpipe.worker.runtime import execution, harness
from qpipe.worker.runtime.c_program import CProgram
from qpipe.worker.runtime.executable import Executable
from qpipe.worker.runtime.machine import compile_for_host
from qpipe.worker.runtime.program import Program

_FURTHEST_PIXEL = 1024
_OVERSHOOT = 0.1
"""A filter may take a picture or a sound beyond its range by this share of it."""
_AS_PIXELS = Preprocess(std=[1 / 255])


def run(job: Infer, out: Path) -> InferenceFacts:
    signature = job.signature
    if isinstance(given := job.program, SourceProgram):
        driver = harness.driver_for(given.delegates)
        compile_for_host(harness.completed(given.files, given.symbol, driver, out), out / HOST_LIBRARY)
        program: Executable = CProgram(out / HOST_LIBRARY, given.symbol, given.signature, job.has_state, driver)
    else:
        program = Program(given.pte, given.graphs, given.shim, given.native, methods=signature.methods)
    samples = Series.write(out / "inputs", _samples(job, job.data) if job.data else [()])
    try:
        if reason := program.unproven():
            raise CannotRun(reason)
        raw = execution.outputs(program, samples, signature)
        decoded = raw if job.raw else (interface.decode(x, signature.outputs) for x in raw)
        results = Series.write(out / "outputs", decoded)
    except CannotRun as reason:
        raise UsageError(f"cannot run the program: {reason}", hint="build it again") from None
    except Failed as failure:
        raise StageError(f"the program does not run: {failure}") from None
    # `numpy.savez` takes the names as keywords, among its own.
    with zipfile.ZipFile(out / OUTPUTS, "w") as archive:
        for name, tensor in _named(results, signature.outputs):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, tensor.numpy())
    return InferenceFacts(engines=program.engines, samples=len(samples))


def _named(results: Series, ports: list[Port]) -> Iterator[tuple[str, torch.Tensor]]:
    for place, port in enumerate(ports):
        own = results.select(places=[place])
        if results.varies(place):
            yield from ((f"{port.name}/{index}", tensor) for index, (tensor,) in enumerate(own))
        else:
            yield port.name, own.stacked(len(own))[0]


def _samples(job: Infer, data: DataSpec) -> Iterator[eager.Sample]:
    ports = job.signature.inputs
    stored = [{x.spans[at].dtype for x in job.readings if x.spans} for at in range(len(ports))]
    may_be_codes = [
        x.dtype not in own if job.codes is None else job.codes for x, own in zip(ports, stored, strict=True)
    ]
    for record in _records(job, data):
        yield eager.with_event(map(_tensor, record.arrays, ports, may_be_codes), eager.RESTART if record.starts else 0)


def _records(job: Infer, data: DataSpec) -> Iterator[Record]:
    """Reads the data with the first of the build's settings that fits it."""
    ports, fed = list(map(_as_read, job.signature.inputs)), {port.feeds for port in job.signature.outputs}
    errors = []
    for settings in job.as_built if data in job.as_built else (*job.as_built, data):
        query = Query(settings, ports, ("data",), job.has_state)
        found = readers.with_optional(query, fed, _preprocess(job), 0)
        try:
            first = next(found)
            if not data.columns:
                _require_order(query, job)
        except UsageError as error:
            errors.append((settings == data, error))
        else:
            _require_known_scale(query, job)
            starts = {at: _start(job, at) for at, port in enumerate(ports) if port not in query.ports}
            return (
                replace(record, arrays=[starts.get(at, array) for at, array in enumerate(record.arrays)])
                for record in itertools.chain([first], found)
            )
    # A fault in a row says the most. Failing that, the user knows only of their own settings.
    raise max(errors, key=lambda pair: (bool(pair[1].location), pair[0]))[1]


def _start(job: Infer, place: int) -> Array:
    """A fed input that the data leaves out starts where verification did, as it does in firmware."""
    port, verified = _as_read(job.signature.inputs[place]), job.readings[-1].spans if job.readings else []
    if (value := verified[place].start if verified else 0) is None:
        message = f'the data has no "{port.name}", which the build started at values of its own'
        raise UsageError(message, hint="give it too; only its first sample is used")
    return np.full(port.shape, value, port.dtype)


def _require_order(query: Query, job: Infer) -> None:
    known = [reading.columns for reading in job.readings]
    other = next((names for names in known if columns.are_reordered(names, query.columns)), None)
    if other and query.columns not in known:
        message = f"{query.origin} has [{listing(query.columns)}], and the build read [{listing(other)}]"
        raise UsageError(message, hint="name them in the model's order with --columns")


def _span(job: Infer) -> tuple[float, float] | None:
    """Gives the span of the build's samples for the first input, which is the one that pictures and sounds fill."""
    spans = [reading.spans[0] for reading in job.readings if reading.spans]
    return (min(x.low for x in spans), max(x.high for x in spans)) if spans else None


def _is_settled(kind: str, job: Infer) -> bool:
    """Tells whether the build or the input itself says what values a picture or a sound becomes."""
    port = _as_read(job.signature.inputs[0])
    is_stated = kind == "pictures" and bool(job.preprocess or port.mean)
    return is_stated or port.dtype != "float32" or any(reading.kind == kind for reading in job.readings)


def _preprocess(job: Infer) -> Preprocess | None:
    """Pictures go from 0 to 255 if the build's samples did, or else if the input's scale is 1."""
    if _is_settled("pictures", job):
        return job.preprocess
    if span := _span(job):
        return _AS_PIXELS if span[1] > 255 / 4 else None
    return _AS_PIXELS if job.signature.inputs[0].scale == 1 else None


def _require_known_scale(query: Query, job: Infer) -> None:
    if query.kind not in ("pictures", "sounds") or _is_settled(query.kind, job) or not (span := _span(job)):
        return
    low, high = (-1, 1) if query.kind == "sounds" else (0, 255 if _preprocess(job) else 1)
    if span[0] < low - _OVERSHOOT * high or span[1] > high + _OVERSHOOT * high:
        message = (
            f"the build's samples went from {span[0]:.3g} to {span[1]:.3g}, and {query.kind} go from {low} to {high}"
        )
        raise UsageError(message, hint=f"give arrays that are prepared as the build's were, or build from {query.kind}")


def _as_read(port: Port) -> Port:
    """Gives the port as the model has it."""
    ordered = port.with_axis_moved(-1, 1) if port.layout else port
    return ordered.model_copy(update={"dtype": "float32" if port.scale else port.dtype})


def _tensor(array: Array, port: Port, may_be_codes: bool) -> torch.Tensor:
    """Data of the input's own integer type may be its codes. Any other holds the model's values."""
    if may_be_codes and port.scale and array.dtype == port.dtype:
        fits_either_order = port.layout and port.shape == _as_read(port).shape
        return as_tensor(np.moveaxis(array, -1, 1) if fits_either_order else array, port)
    values = as_tensor(records.normalised(array, port), _as_read(port))
    if port.mean and (interface.as_pixels(values, port) - 127.5).abs().max() > _FURTHEST_PIXEL:
        hint = "give pixels as uint8, or values as the model takes them"
        raise UsageError(f'the data for "{port.name}" is far outside what normalised pixels can be', hint=hint)
    return values
