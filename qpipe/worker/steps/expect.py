"""Runs a .pte from any source on its owner's inputs, against the outputs that they expect."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch

from qpipe.errors import UsageError, listing
from qpipe.facts import Port
from qpipe.facts.numerics import ExpectationFacts, OutputError
from qpipe.jobs import Expect
from qpipe.spec.sections import DataSpec
from qpipe.worker.analysis import batches
from qpipe.worker.analysis.errors import Errors
from qpipe.worker.analysis.output_sources import Sources
from qpipe.worker.frontend.data import arrays, records
from qpipe.worker.frontend.data.query import Query
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.pte import contents
from qpipe.worker.pte.support import CannotRun, Failed
from qpipe.worker.quantize import interface
from qpipe.worker.runtime import execution
from qpipe.worker.runtime.program import Program


def run(job: Expect, out: Path) -> ExpectationFacts:
    program = Program(job.pte, job.graphs, job.shim, job.native, methods=[job.method])
    signature = contents.describe(program.pte).signature(job.method)
    inputs = signature.inputs
    outputs = [x.model_copy(update={"name": x.name.replace("output", "expected")}) for x in signature.outputs]
    if not (inputs and outputs):
        raise UsageError(f"{job.method} has no {'outputs' if inputs else 'inputs'} for --data to give")
    samples, expected = _read(job.data, inputs), _read(job.data, outputs)
    if len(samples) != len(expected):
        raise UsageError(f"{job.data.name} has {len(samples)} inputs and {len(expected)} expected outputs")
    # Codes are compared as real values where the program says what they mean.
    expected_ports = [
        port.model_copy(update={"scale": None}) if x.is_floating_point() else port
        for port, x in zip(outputs, expected[0], strict=True)
    ]
    try:
        if reason := program.unproven():
            raise CannotRun(reason)
        results = (interface.decode(raw, outputs) for raw in execution.outputs(program, samples, signature))
        decoded = (interface.decode(wanted, expected_ports) for wanted in expected)
        with batches.spooled(results) as actual, batches.spooled(decoded) as wanted:
            errors = [_error(wanted, actual, index) for index in range(len(outputs))]
    except CannotRun as reason:
        return ExpectationFacts(cannot_run=str(reason))
    except Failed as failure:
        return ExpectationFacts(engines=program.engines, failure=str(failure))
    return ExpectationFacts(engines=program.engines, outputs=errors)


def _error(wanted: Series, actual: Series, output: int) -> OutputError:
    """With no graph to tell, values from 0 to 1 are taken for probabilities."""
    are_probabilities = all(bool(((x >= 0) & (x <= 1)).all()) for (x,) in batches.of_output(output, wanted))
    sources = Sources(are_probabilities, quantities=not are_probabilities)
    return Errors.between(wanted, actual, output, sources).summary(f"output {output}")


def _read(file: Path, ports: list[Port]) -> Series:
    def tensors(record: records.Record) -> list[torch.Tensor]:
        return [
            records.as_tensor(
                array, port.model_copy(update={"dtype": "float32"}) if port.scale and array.dtype.kind == "f" else port
            )
            for array, port in zip(record.arrays, ports, strict=True)
        ]

    try:
        with ExitStack() as files:
            archive = arrays.Archive(file, files)
            if missing := [port.name for port in ports if port.name not in archive]:
                hint = "name the arrays input_0, input_1, ... and expected_0, expected_1, ..."
                raise UsageError(f"{file.name} has no {listing(missing)}; it holds {listing(archive)}", hint=hint)
            every = Query(DataSpec(path=file), ports, ("data",)).in_order
            found = records.split([archive[port.name] for port in ports], None, ports, every)
            series = Series.write(Path(tempfile.mkdtemp(), "series"), map(tensors, found))
    except arrays.DAMAGED as error:
        raise UsageError(f"{file.name} is not a readable .npz file: {error}") from None
    if not series:
        raise UsageError(f"{file.name} holds no samples")
    return series
