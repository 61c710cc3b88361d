"""Divides the samples for a model with state into sequences."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from qpipe.errors import UsageError
from qpipe.facts import Port
from qpipe.worker.frontend.data import records
from qpipe.worker.frontend.data.query import Query
from qpipe.worker.frontend.data.records import Column, Record


def split(columns: Sequence[Column], labels: Column | None, query: Query) -> Iterator[Record]:
    """Splits arrays into samples. Their first axes count sequences if they cannot count samples."""
    if query.has_state and all(map(_holds_sequences, columns, query.ports)):
        records.require_same_length(columns, labels, "sequences")
        for index in query.candidates(columns[0].length):
            yield from _one([column.row(index) for column in columns], labels and labels.row(index), query)
    elif query.data.sequences:
        yield from _one(columns, labels, query)
    else:
        yield from records.split(columns, labels, query.ports, query.in_order if query.has_state else query.candidates)


def marked(samples: Iterable[Record]) -> Iterator[Record]:
    """Marks samples as one sequence."""
    for index, (sample, following) in enumerate(itertools.pairwise(itertools.chain(samples, [None]))):
        assert sample
        yield replace(sample, starts=index == 0, goes_on=following is not None)


def _one(columns: Sequence[Column], labels: Column | None, query: Query) -> Iterator[Record]:
    if not labels or labels.shape[:1] == columns[0].shape[:1]:
        return marked(records.split(columns, labels, query.ports, query.in_order))
    whole = labels.part(0, 1).squeeze()
    return (sample.labelled(whole) for sample in marked(records.split(columns, None, query.ports, query.in_order)))


def _holds_sequences(column: Column, port: Port) -> bool:
    def fits(shape: Sequence[int]) -> bool:
        try:
            records.rows_per_sample(shape, port, column.where)
        except UsageError:
            return False
        return True

    if port.varies:
        return len(column.shape) > len(port.shape) + 1
    return len(column.shape) > 1 and not fits(column.shape) and fits(column.shape[1:])
