"""Reads samples from a CSV file: one to a row, with the inputs' elements in order."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from qpipe.errors import UsageError, listing
from qpipe.worker.frontend.data.csv_file import CsvFile
from qpipe.worker.frontend.data.csv_rows import is_number
from qpipe.worker.frontend.data.query import LABEL_NAMES, Query
from qpipe.worker.frontend.data.records import Record

_TOTAL = re.compile(r"(grand )?(total|sum|mean|average):?", re.IGNORECASE)
_SURELY_LABELS = ("label", "labels", "class")
_SELDOM_INPUTS = (*_SURELY_LABELS, "", "time", "timestamp", "date", "id", "index")


def read(path: Path, query: Query) -> Iterator[Record]:
    sizes = [math.prod(port.shape) for port in query.ports]
    table = CsvFile(path, sum(sizes))
    names = [end for name in query.wanted for end in name.split("..")]
    hint = f"say which, as in {query.how_to_say('header', True)}; or mend the row"
    table.take_header(query.data.header, [*names, query.labels or "label"], hint)
    is_only_header = not table.header and len(table.rows) == 1 and not any(map(is_number, table.rows[0].cells))
    if not table.rows or is_only_header:
        raise UsageError(f"{table.name} holds no row of {sum(sizes)} numbers")
    if total := next((cell for cell in table.rows[-1].cells if _TOTAL.fullmatch(cell)), None):
        raise table.fail(table.rows[-1], f'the last row says "{total}", so it is no sample', "remove it")
    label = _label_column(table, query.labels) if query.labels else None
    columns = _input_columns(table, query, label, sum(sizes))
    if table.header or not query.columns:
        query.took(list(map(table.title, columns)), table.name)
    query.require_room(len(table.rows))
    for values in table.numbers(columns if label is None else [*columns, label]):
        *parts, rest = np.split(np.array(values), np.cumsum(sizes))
        arrays = [part.reshape(port.shape) for part, port in zip(parts, query.ports, strict=True)]
        yield Record(arrays, None if label is None else rest.squeeze())


def _has_index(table: CsvFile) -> bool:
    """Tells whether the first column numbers the rows, as pandas and R write it under an empty name."""
    return table.header[:1] == [""]


def _label_column(table: CsvFile, name: str) -> int:
    if name.lower() in ("first", "last") and name.lower() not in map(str.lower, table.header):
        return int(_has_index(table)) if name.lower() == "first" else table.width - 1
    if not table.header and not name.isdecimal():
        hint = "with no header, write `labels: first` or `labels: last`"
        raise UsageError(f'{table.name} has no column "{name}"', hint=hint)
    return table.column(name)


def _input_columns(table: CsvFile, query: Query, label: int | None, elements: int) -> list[int]:
    if query.wanted:
        columns = table.columns(query.wanted)
        if len(columns) != elements or label in columns:
            problem = (
                "include the labels" if label in columns else f"are {len(columns)}, and the model takes {elements}"
            )
            raise UsageError(f"the `columns` of {table.name} {problem}", key=(*query.key, "columns"))
        return columns
    columns = [at for at in range(int(_has_index(table)), table.width) if at != label]
    named = [at for at in columns if table.title(at).lower() in LABEL_NAMES]
    # A file with labels can serve for calibration too, if it leaves no doubt which they are.
    if label is None and len(named) == 1 and table.title(named[0]).lower() in _SURELY_LABELS:
        columns.remove(named[0])
    if len(columns) == elements and not any(table.title(at).lower() in _SURELY_LABELS for at in columns):
        return columns
    titles = [table.title(at) for at in range(table.width)]
    message = f"{table.name} has the columns [{listing(titles)}], and the model takes {elements} values"
    if table.width - (label is not None) < elements:
        raise UsageError(message, hint="each row is one sample; see `model.inputs`")
    likely = [table.title(at) for at in columns if table.title(at).lower() not in _SELDOM_INPUTS]
    example = (likely if len(likely) >= elements else titles)[:elements]
    example = example if elements <= 8 else [f"{example[0]}..{example[-1]}"]
    raise UsageError(message, hint=f"say which are the inputs, as in {query.how_to_say('columns', example)}")
