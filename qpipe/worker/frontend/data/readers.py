"""Choose the reader for a `data:` entry."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from qpipe.cache.keys import visible_files
from qpipe.errors import Key, UsageError
from qpipe.facts import Port
from qpipe.spec.sections import DataSpec, Preprocess
from qpipe.worker.frontend.data import arrays, pictures, table
from qpipe.worker.frontend.data.records import Record
from qpipe.worker.process import usercode

_RANDOM_SAMPLES = 32


def records(data: DataSpec, ports: list[Port], preprocess: Preprocess | None, seed: int, key: Key) -> Iterator[Record]:
    """`preprocess` is the model's own, for whatever the spec leaves unsaid."""
    if data.path:
        found = _from_path(data.path, data, ports, preprocess or Preprocess())
    elif data.source:
        found = _from_code(data, ports, seed, key)
    else:
        found = _random(ports, data.limit or _RANDOM_SAMPLES, np.random.default_rng([seed, *str(key).encode()]))
    try:
        if (first := next(found, None)) is None:
            raise UsageError(f"{data.path.name if data.path else data.source} holds no samples")
        yield from itertools.islice(itertools.chain([first], found), data.limit)
    except UsageError as error:
        error.key = error.key or key
        raise


def _from_path(path: Path, data: DataSpec, ports: list[Port], preprocess: Preprocess) -> Iterator[Record]:
    files = visible_files(path) if path.is_dir() else [path]
    images = [file for file in files if file.suffix.lower() in pictures.SUFFIXES]
    tensors = [file for file in files if file.suffix.lower() in arrays.SUFFIXES]
    if images and tensors:
        raise UsageError(f"{path.name} holds both pictures and arrays, such as {images[0].name} and {tensors[0].name}")
    if images:
        given = data.preprocess.model_dump(exclude_unset=True) if data.preprocess else {}
        folder = path if path.is_dir() else path.parent
        yield from pictures.read(folder, images, ports, bool(data.labels), preprocess.model_copy(update=given))
        return
    if data.preprocess:
        raise UsageError(f"preprocess applies to pictures, and {path.name} holds none")
    tables = [file for file in files if file.suffix.lower() in table.SUFFIXES]
    if not (tensors or tables or path.is_dir()):
        kinds = ", ".join((*arrays.SUFFIXES, *table.SUFFIXES))
        raise UsageError(f"{path.name} is not of a kind that qpipe reads", hint=f"give one of {kinds}, or a folder")
    for file in tensors or tables:
        yield from (arrays if tensors else table).read(file, ports, data.labels)


def _from_code(data: DataSpec, ports: list[Port], seed: int, key: Key) -> Iterator[Record]:
    assert data.source
    usercode.seed(seed)
    found: Any = usercode.load(data.source, key)
    if callable(found):
        found = usercode.traced(data.source, found)(**data.args)
    if isinstance(found, torch.Tensor | np.ndarray | Mapping | tuple):
        found = [found]
    elif not hasattr(found, "__iter__") and hasattr(found, "__len__"):
        found = map(found.__getitem__, range(len(found)))
    elif not hasattr(found, "__iter__"):
        raise UsageError(
            f"{data.source} gives {type(found).__name__}, not samples", hint="yield them, or return a Dataset"
        )
    items, end = usercode.traced(data.source, iter)(found), object()
    while (item := usercode.traced(data.source, next)(items, end)) is not end:
        yield from arrays.from_object(item, ports, data.labels, f"what {data.source} gives")


def _random(ports: list[Port], count: int, generator: np.random.Generator) -> Iterator[Record]:
    for _ in range(count):
        # 0 and 1 are the only integers that are sure to be valid indices and flags.
        yield Record(
            [
                generator.standard_normal(port.shape)
                if "float" in port.dtype
                else generator.integers(2, size=port.shape)
                for port in ports
            ]
        )
