"""Reads the samples that the user's code gives: arrays, a generator, a Dataset or a DataLoader."""

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from qpipe import limits
from qpipe.errors import UsageError
from qpipe.spec.fields import Reference
from qpipe.worker.frontend.data import arrays, selection
from qpipe.worker.frontend.data.query import Query
from qpipe.worker.frontend.data.records import Record
from qpipe.worker.process import usercode

_LOOK_AHEAD_SAMPLES, _LOOK_AHEAD_BYTES = 100_000, 1 << 30
"""A `limit` chooses from this much of a source that has no length."""


def read(source: Reference, query: Query, seed: int) -> Iterator[Record]:
    if isinstance(query.data.labels, Path):
        raise UsageError(f"a file of labels goes with a folder of samples, and not with {source}")
    usercode.seed(seed)
    with usercode.running(source):  # throughout, since a generator runs as it is read
        found, limit = _load(source, query), query.data.limit
        where = f"what {source} gives"
        records = (record for item in _items(found, query) for record in arrays.from_object(item, query, where))
        if _is_indexed(found) or _is_plain_loader(found):
            yield from records
        elif limit:
            yield from _beginning(records, limit, source)
        else:
            has_length = isinstance(found.dataset if isinstance(found, DataLoader) else found, Sized)
            yield from records if has_length else _ending(records, source)


def _load(source: Reference, query: Query) -> Any:
    found: Any = usercode.load(source, query.key)
    if callable(found):
        found = found(**query.data.args)
    if isinstance(found, torch.Tensor | np.ndarray | Mapping | tuple):
        return [found]
    if isinstance(found, str) or not (hasattr(found, "__iter__") or _is_indexed(found)):
        raise UsageError(f"{source} gives {type(found).__name__}, not samples", hint="yield them, or return a Dataset")
    return found


def _is_indexed(found: Any) -> bool:
    return isinstance(found, Sized) and hasattr(found, "__getitem__") and not isinstance(found, IterableDataset)


def _is_plain_loader(found: Any) -> bool:
    """Tells whether an object is a DataLoader that makes batches of one size from a known list of indices."""
    if not isinstance(found, DataLoader):
        return False
    return bool(found.batch_size) and _is_indexed(found.dataset) and isinstance(found.sampler, Sized)


def _items(found: Any, query: Query) -> Any:
    """Iterates over a source, but skips items that a limit cannot need. Each item is at least one sample."""
    limit = query.data.limit if query.may_skip else None
    if _is_indexed(found):  # by index, since Keras's iterators have a length and yet never end
        query.require_room(len(found))
        return map(found.__getitem__, selection.spread(len(found), limit or len(found)))
    if _is_plain_loader(found):
        query.require_room(len(found))
        if limit:
            return _spread_loader(found, limit * math.prod(query.ports[0].shape[:1]))
    return found


def _spread_loader(loader: DataLoader[Any], rows: int) -> DataLoader[Any]:
    """Makes new batches from all over a loader's data, since each of its own may hold a single class."""
    assert loader.batch_size
    order = list(loader.sampler)
    chosen = selection.spread(len(order), math.ceil(rows / loader.batch_size) * loader.batch_size)
    return DataLoader(
        loader.dataset,
        loader.batch_size,
        sampler=[order[at] for at in chosen],
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        drop_last=loader.drop_last,
        worker_init_fn=loader.worker_init_fn,
    )


def _ending(records: Iterable[Record], source: Reference) -> Iterator[Record]:
    subject, size = f"{source} has given", 0
    for count, record in enumerate(records, 1):
        limits.UNSIZED_SAMPLES.require(count, subject)
        limits.UNSIZED_BYTES.require(size := size + record.nbytes, subject)
        yield record


def _beginning(records: Iterable[Record], limit: int, source: Reference) -> Iterator[Record]:
    """Yields as much of a source as a limit chooses from, since the source may be endless."""
    classes: list[Hashable] = []
    size = 0
    for count, record in enumerate(records):
        if count >= limit and (count >= _LOOK_AHEAD_SAMPLES or size >= _LOOK_AHEAD_BYTES):
            runs = [own for own, _ in itertools.groupby(classes)]
            if 1 < len(runs) == len(set(runs)) <= len(classes) // 10:
                message = f"{source} is sorted by class, and goes on after the {count:,} samples that `limit` looks at"
                raise UsageError(message, hint="shuffle it, or return a Dataset")
            return
        size += record.nbytes
        if record.label is not None:
            classes.append(record.class_key)
        yield record
