"""Chooses the reader for a `data:` entry."""

import copy
import math
from collections.abc import Container, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from qpipe import limits
from qpipe.cache.files import visible_files
from qpipe.errors import UsageError
from qpipe.facts import Port
from qpipe.spec.sections import Preprocess
from qpipe.worker.frontend.data import arrays, csv_file, folders, pictures, selection, sequences, sounds, sources, table
from qpipe.worker.frontend.data.query import Query
from qpipe.worker.frontend.data.records import Array, Record

_RANDOM_SAMPLES = 32
_KINDS = {
    "pictures": pictures.SUFFIXES,
    "arrays": arrays.SUFFIXES,
    "tables": csv_file.SUFFIXES,
    "sounds": sounds.SUFFIXES,
}


def records(query: Query, preprocess: Preprocess | None, seed: int) -> Generator[Record, None, None]:
    """Reads the samples. `preprocess` is the model's own, and applies where the spec says nothing."""
    candidates, limit = _candidates(query, preprocess, seed), query.data.limit
    found = selection.limited(candidates, limit, query.has_state) if limit and not query.data.random else candidates
    count, size, subject = 0, 0, f"{query.origin} has at least"
    try:
        for count, record in enumerate(found, 1):
            limits.SAMPLES.require(count, subject)
            limits.SAMPLE_BYTES.require(size := size + record.nbytes, subject)
            query.sequences += record.starts
            yield record
        if not count:
            raise UsageError(f"{query.origin} holds no samples")
    except UsageError as error:
        error.key = error.key or query.key
        raise
    finally:
        candidates.close()  # a source that is left unfinished still holds the working folder


def _candidates(query: Query, preprocess: Preprocess | None, seed: int) -> Generator[Record, None, None]:
    """Reads all samples, except that under a limit readers leave out some that would cost time."""
    data = query.data
    if data.sequences and not query.has_state:
        hint = "remove `sequences`, or tie the model's state with `feeds` under interface.outputs"
        raise UsageError("the model has no state to reset between sequences", hint=hint, key=(*query.key, "sequences"))
    if data.path:
        yield from _from_path(data.path, query, preprocess or Preprocess())
    elif data.source:
        query.kind = "source"
        yield from sources.read(data.source, query, seed)
    else:
        query.kind = "random"
        query.require_room(count := data.limit or _RANDOM_SAMPLES)
        generator = np.random.default_rng([seed, *str(query.key).encode()])
        yield from (Record([_random(port, generator) for port in query.ports]) for _ in range(count))


def with_optional(
    query: Query, labels: Container[str | None], preprocess: Preprocess | None, seed: int
) -> Iterator[Record]:
    """Reads samples that may leave out the inputs with these labels, all together. Those inputs are then zero."""
    ports = query.ports
    needed = [port for port in ports if port.label not in labels]
    if query.data.random and not needed:
        yield Record([np.zeros(port.shape, port.dtype) for port in ports])
        return
    if needed and len(needed) < len(ports) and (query.data.random or not _fits(query, preprocess, seed)):
        query.ports = needed
        zeros = [None if port in needed else np.zeros(port.shape, port.dtype) for port in ports]
        for record in records(query, preprocess, seed):
            given = iter(record.arrays)
            yield replace(record, arrays=[next(given) if zero is None else zero for zero in zeros])
    else:
        yield from records(query, preprocess, seed)


def _fits(query: Query, preprocess: Preprocess | None, seed: int) -> bool:
    try:
        with closing(_candidates(copy.copy(query), preprocess, seed)) as found:
            return bool(next(found, None))
    except UsageError:
        return False


def _from_path(path: Path, query: Query, preprocess: Preprocess) -> Iterator[Record]:
    data, folder = query.data, path if path.is_dir() else path.parent
    kind, files = _samples_in(path, query)
    query.kind = kind
    files_to_a_sample = math.prod(query.ports[0].shape[:1]) if kind == "pictures" else 1
    query.require_room(len(files) // files_to_a_sample)
    if kind == "pictures" and data.sequences:
        raise UsageError("a picture is one sample, and no sequence", hint="give each sequence as an array")
    if kind != "pictures" and data.preprocess:
        raise UsageError(f"preprocess applies to pictures, and {path.name} holds none")
    if kind != "sounds" and data.sample_rate and len(query.key) > 1:
        raise UsageError(f"sample_rate applies to WAV files, and {path.name} holds none")
    is_recorded = kind in ("pictures", "sounds")
    if is_recorded and (query.wanted or (isinstance(data.labels, str) and "." in data.labels)):
        hint = f"for {kind}, `labels:` is `folders` or a .csv file, and `columns:` are that file's"
        raise UsageError(f"{path.name} holds {kind}, which have no columns or arrays to name", hint=hint)
    is_outside = is_recorded or isinstance(data.labels, Path) or (data.labels == "folders" and path.is_dir())
    query.labels_are_outside = bool(data.labels) and is_outside
    classes = folders.labels(folder, files, query) if query.labels_are_outside else {}
    groups = folders.by_class(folder, files, classes)
    if data.limit and query.may_skip:
        groups = folders.shares(groups, data.limit * files_to_a_sample)
    if kind == "pictures":
        given = data.preprocess.model_dump(exclude_unset=True) if data.preprocess else {}
        yield from pictures.read(
            list(folders.in_turns(groups)), classes, query.ports, preprocess.model_copy(update=given)
        )
        return
    read_sound = sounds.Sounds(files, query).read if kind == "sounds" else None
    numbers = {file: number for number, group in enumerate(groups) for file in group}
    for file in sorted(numbers) if query.may_skip or not data.limit else folders.in_turns(groups):
        found = read_sound(file) if read_sound else (arrays if kind == "arrays" else table).read(file, query)
        for record in sequences.marked(found) if data.sequences and kind == "tables" else found:
            grouped = replace(record, group=numbers[file])
            yield grouped.labelled(np.array(classes[file])) if classes else grouped


def _samples_in(path: Path, query: Query) -> tuple[str, list[Path]]:
    """Finds the one kind of file that holds the samples, and the files of that kind."""
    files = [file for file in (visible_files(path) if path.is_dir() else [path]) if file != query.data.labels]
    found = {kind: [x for x in files if x.suffix.lower() in suffixes] for kind, suffixes in _KINDS.items()}
    # A table beside pictures describes them. Beside arrays, it could as well be more samples.
    kinds = [kind for kind in found if found[kind] and not (kind == "tables" and found["pictures"])]
    if "sounds" in kinds and len(kinds) > 1:
        # Other files beside sounds were made from them, and are what the model takes. A few tables describe them.
        are_described = kinds == ["tables", "sounds"] and len(found["tables"]) < len(found["sounds"])
        kinds.remove("tables" if are_described else "sounds")
    if len(kinds) > 1:
        examples = " and ".join(found[kind][0].name for kind in kinds[:2])
        hint = "move one kind away; name a .csv file of labels with `labels:`"
        raise UsageError(f"{path.name} holds both {kinds[0]} and {kinds[1]}, such as {examples}", hint=hint)
    if not kinds and not path.is_dir():
        known = ", ".join((*arrays.SUFFIXES, *csv_file.SUFFIXES, sounds.SUFFIXES[0]))
        raise UsageError(f"{path.name} is not of a kind that qpipe reads", hint=f"give one of {known}, or a folder")
    kind = kinds[0] if kinds else "arrays"
    query.skipped = len(files) - len(found[kind])
    return kind, found[kind]


def _random(port: Port, generator: np.random.Generator) -> Array:
    if port.scale:
        return generator.integers(*port.limits, port.shape, np.dtype(port.dtype), endpoint=True)
    # 0 and 1 are the only integers that are sure to be valid indices and flags.
    return generator.standard_normal(port.shape) if "float" in port.dtype else generator.integers(2, size=port.shape)
