"""Read a set of samples once, into the form that every later step streams."""

import math
from pathlib import Path

import numpy as np
import torch

from qpipe.errors import UsageError
from qpipe.facts import Port, interface
from qpipe.facts.model import ExportFacts, SampleFacts, Spread
from qpipe.jobs import Samples
from qpipe.worker.frontend.data import labels, readers
from qpipe.worker.frontend.data.query import Query
from qpipe.worker.frontend.data.records import Array, as_tensor
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.ir import eager


class _Tally:
    def __init__(self, port: Port) -> None:
        self.name = port.name
        self.low, self.high = math.inf, -math.inf
        self.samples = self.values = 0
        self.total = self.squares = 0.0
        self.first_not_finite: int | None = None
        self.varies, self.whole = False, True

    def add(self, stored: Array, converted: Array) -> None:
        if not self.samples:
            self.first, self.dtype = converted, stored.dtype.name
        self.varies = self.varies or not np.array_equal(converted, self.first)
        values = converted[np.isfinite(converted)].astype(np.float64)
        if values.size < converted.size and self.first_not_finite is None:
            self.first_not_finite = self.samples
        self.samples += 1
        self.values += values.size
        self.low, self.high = values.min(initial=self.low), values.max(initial=self.high)
        self.total, self.squares = self.total + values.sum(), self.squares + np.square(values).sum()
        self.whole = self.whole and np.array_equal(values, values.round())

    def spread(self) -> Spread:
        count = max(self.values, 1)
        return Spread(
            name=self.name,
            low=self.low,
            high=self.high,
            std=math.sqrt(max(0, self.squares / count - (self.total / count) ** 2)),
            first_not_finite=self.first_not_finite,
            varies=self.varies,
            whole_numbers=self.whole,
            stored_dtype=self.dtype,
        )


def run(job: Samples, out: Path) -> SampleFacts:
    model, key = job.export.facts(ExportFacts), ("data", job.role)
    if job.data.labels and job.data.random:
        raise UsageError("random samples have no labels", key=(*key, "labels"))
    ports = interface.wanted(model, job.interface).inputs  # they say how to normalise pictures
    tallies, query = [_Tally(port) for port in ports], Query(job.data, ports, key, model.has_state)
    scored = []
    with Series.writer(out / "inputs") as inputs, Series.writer(out / labels.LABELS) as known:
        for record in readers.records(query, model.preprocess, job.seed):
            tensors = [as_tensor(array, port) for array, port in zip(record.arrays, model.inputs, strict=True)]
            if record.label is not None or not job.data.labels:
                scored.append(inputs.count)
            inputs.add(eager.cued(tensors, eager.RESTART if record.starts else 0))
            if record.label is not None:
                known.add(
                    [torch.from_numpy(record.label.astype(np.float32 if record.label.dtype.kind == "f" else np.int64))]
                )
            for tally, stored, tensor in zip(tallies, record.arrays, tensors, strict=True):
                tally.add(stored, tensor.numpy())
    labels.save_rows(out, scored)
    return SampleFacts(
        count=tallies[0].samples,
        inputs=[tally.spread() for tally in tallies],
        labelled=bool(job.data.labels),
        random=job.data.random,
        reading=query.reading(),
    )
