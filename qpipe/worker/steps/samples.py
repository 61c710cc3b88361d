"""Reads a set of samples once, into the series that every later step streams: one sample of each method at a time."""

import itertools
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from qpipe.errors import Key, UsageError
from qpipe.facts import FORWARD, Port, interface, own
from qpipe.facts.model import ExportFacts, SampleFacts
from qpipe.jobs import Samples
from qpipe.spec.sections import DataSpec
from qpipe.worker.frontend.data import labels, readers, script
from qpipe.worker.frontend.data.query import Query
from qpipe.worker.frontend.data.records import as_tensor, decoded, normalised
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.frontend.data.tally import Distinct, Tally
from qpipe.worker.ir import eager

_FIRST = 8
"""The prelude may draw on so many samples."""


@dataclass
class _Read:
    samples: Series
    scored: list[int]
    facts: SampleFacts


def run(job: Samples, out: Path) -> SampleFacts:
    model = job.export.facts(ExportFacts)
    ports, given = interface.wanted(model, job.interface).inputs, {FORWARD: job.data} | job.methods
    read = {
        name: _read(job, name, given.get(name, DataSpec(random=True)), own(ports, name), out)
        for name in model.methods
        if own(ports, name)
    }
    # A method with fewer samples goes through them again.
    leader = next((x.samples for x in read.values() if x.facts.reading.sequences), read[FORWARD].samples)
    count = max(len(x.samples) for name, x in read.items() if name in given)

    def iteration(index: int) -> eager.Sample:
        tensors = (tensor for x in read.values() for tensor in x.samples[index % len(x.samples)])
        return eager.with_event(tensors, leader.event(index % len(leader)))

    prelude = list(script.prelude(model, list(map(iteration, range(min(count, _FIRST))))))
    if prelude or len(read) > 1:
        first = eager.with_event(iteration(0), eager.RESTART if model.has_state else 0)
        Series.write(out / "inputs", itertools.chain(prelude, [first], map(iteration, range(1, count))))
        for method in read.values():
            shutil.rmtree(method.samples.folder)
    else:
        read[FORWARD].samples.folder.rename(out / "inputs")
    labels.save_rows(out, {name: [len(prelude) + row for row in read[name].scored] for name in read if name in given})
    spreads = [spread for x in read.values() for spread in x.facts.inputs]
    further = {name: read[name].facts for name in job.methods}
    return read[FORWARD].facts.model_copy(update={"inputs": spreads, "further": further})


def _read(job: Samples, method: str, data: DataSpec, ports: list[Port], out: Path) -> _Read:
    """Reads one method's data. The ports are the interface's, which say how to normalise pictures."""
    model, scored = job.export.facts(ExportFacts), []
    key: Key = ("data", job.role) if method == FORWARD else ("methods", method, "data", job.role)
    if data.labels and data.random:
        raise UsageError("random samples have no labels", key=(*key, "labels"))
    query, stored = Query(data, ports, key, model.has_state), list[str]()
    fed, taken = {port.feeds for port in model.outputs}, own(model.inputs, method)
    with Series.writer(out / f"of-{method}") as inputs, Series.writer(labels.place(out, method)) as known:
        for record in readers.with_optional(query, fed, model.preprocess, job.seed):
            arrays = list(map(decoded, record.arrays, ports))
            tensors = list(map(as_tensor, map(normalised, arrays, ports), taken))
            stored = stored or [array.dtype.name for array in arrays]
            if record.label is not None or not data.labels:
                scored.append(inputs.count)
            inputs.add(eager.with_event(tensors, eager.RESTART if record.starts else 0))
            if record.label is not None:
                dtype = np.float32 if record.label.dtype.kind == "f" else np.int64
                known.add([torch.from_numpy(record.label.astype(dtype))])
    # In a pass of its own, so that a source which never ends reaches its limit sooner.
    samples, tallies, distinct = Series(out / f"of-{method}"), list(map(Tally, ports, stored)), Distinct()
    for sample in samples:
        distinct.add(arrays := [tensor.numpy() for tensor in sample])
        for tally, array in zip(tallies, arrays, strict=True):
            tally.add(array)
    spans = [] if data.random else [tally.span() for tally in tallies]
    facts = SampleFacts(
        count=inputs.count,
        distinct=distinct.count,
        inputs=[tally.spread() for tally in tallies],
        labelled=bool(data.labels),
        random=data.random,
        reading=query.reading().model_copy(update={"spans": spans}),
    )
    return _Read(samples, scored, facts)
