"""Samples in a CSV file: one to a row, with the inputs' elements in order."""

import csv
import io
import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from qpipe.errors import Location, UsageError, suggest
from qpipe.facts import Port
from qpipe.text import decode, display
from qpipe.worker.frontend.data.records import Record

SUFFIXES = (".csv", ".tsv")
_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)
_COMMENT = re.compile(r"```|#(?!#+$|N/A$|[A-Z/0]+[!?]$)")
"""A spreadsheet's errors, such as #DIV/0!, are cells."""
_LABEL_NAMES = ("label", "labels", "target", "class", "y")
Row = tuple[int, list[str]]


def _text(path: Path) -> str:
    raw = path.read_bytes()
    try:
        return decode(raw, path.name)
    except UsageError:  # a spreadsheet's code page, which only titles and headers can be affected by
        return decode(raw.decode("cp1252", errors="replace").encode(), path.name)


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        cells = [cell.strip().replace("\N{MINUS SIGN}", "-") for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells and not _COMMENT.match(cells[0]):
            yield reader.line_num, cells


def _delimiter(text: str, elements: int) -> str:
    """The first that cuts the last lines wide enough. The comma comes late, since it may be a decimal mark."""
    tail = [line for line in text.splitlines()[-20:] if re.search(r"\d", line)]
    for enough in (max(2, elements), 2):
        for delimiter in "\t;|, ":
            if sum(len(cells) >= enough for _, cells in _rows("\n".join(tail), delimiter)) * 2 > len(tail):
                return delimiter
    return ","


class _Table:
    def __init__(self, path: Path, elements: int) -> None:
        self.name, self.text = display(path), _text(path)
        self.delimiter = _delimiter(self.text, elements)
        self.rows = list(_rows(self.text, self.delimiter))
        cells = [cell for _, row in self.rows for cell in row]
        self.decimal_comma = any(
            re.fullmatch(r"[-+]?(\d*,(\d{1,2}|\d{4,})|0,\d+)(e[-+]?\d+)?", cell, re.I) for cell in cells
        )
        # Titles, the header and units come before the first row that is mostly numbers.
        start = next(
            (index for index, (_, row) in enumerate(self.rows) if self._is_data(row, elements)), len(self.rows)
        )
        self.header = [cell.lower() for cell in max((row for _, row in self.rows[:start]), key=len, default=[])]
        self.rows = self.rows[start:]
        first = self.rows[0][1] if self.rows else []
        if len(self.header) < len(first):
            self.header = []
        if not self.header and self._is_numbered_header(first):
            self.header = [cell.lower() for cell in self.rows.pop(0)[1]]

    def _is_data(self, row: list[str], elements: int) -> bool:
        numbers = sum(bool(_NUMBER.fullmatch(cell.replace(",", "."))) for cell in row)
        return numbers * 2 > len(row) and len(row) * 2 >= elements

    @staticmethod
    def _is_numbered_header(row: list[str]) -> bool:
        """pandas names columns 0, 1, 2 and so on by default."""
        numbers = [cell for cell in row if _NUMBER.fullmatch(cell)]
        return len(numbers) > 2 and numbers == [str(index) for index in range(len(numbers))]

    def fail(self, line: int, message: str, hint: str | None = None) -> UsageError:
        snippet = self.text.split("\n")[line - 1][:100]
        return UsageError(message, hint=hint, location=Location(self.name, line, snippet=snippet))

    def number(self, line: int, column: int, cell: str) -> float:
        if self.decimal_comma and "." not in cell:
            cell = cell.replace(",", ".")
        elif self.decimal_comma:
            raise self.fail(line, f'"{cell}" has a point, and other numbers have a decimal comma', "use one of them")
        if not _NUMBER.fullmatch(cell):
            what = f'"{cell}", which is not a plain number' if cell else "nothing"
            raise self.fail(
                line, f"column {column + 1} holds {what}", "write numbers like 1234.5, with no unit or grouping"
            )
        return float(cell)

    def label_column(self, labels: str | None, elements: int) -> int | None:
        if labels is None:
            named = [index for index, name in enumerate(self.header) if name in _LABEL_NAMES]
            return named[0] if named and len(self.header) > elements else None
        if labels.lower() in self.header:
            return self.header.index(labels.lower())
        if labels.lower() in ("first", "last"):
            return 0 if labels.lower() == "first" else elements
        hint = (
            suggest(labels, self.header) if self.header else "with no header, write `labels: first` or `labels: last`"
        )
        raise UsageError(f'{self.name} has no column "{labels}"', hint=hint)


def read(path: Path, ports: list[Port], labels: str | None) -> Iterator[Record]:
    sizes = [math.prod(port.shape) for port in ports]
    try:
        table = _Table(path, sum(sizes))
    except csv.Error as error:
        raise UsageError(f"{path.name} is not a readable CSV file: {error}") from None
    if not table.rows:
        raise UsageError(f"{table.name} holds no row of {sum(sizes)} numbers")
    label_column = table.label_column(labels, sum(sizes))
    # An unnamed first column is the row index that pandas and R write.
    index_columns = int(table.header[:1] == [""])
    width = sum(sizes) + (label_column is not None) + index_columns
    for line, cells in table.rows:
        if len(cells) != width:
            hint = f"the model takes {sum(sizes)} values; name a column of labels with `labels:`, and remove any other"
            raise table.fail(line, f"the row has {len(cells)} columns, not {width}", hint)
        used = [column for column in range(index_columns, width) if column != label_column]
        values = np.array([table.number(line, column, cells[column]) for column in used])
        arrays = [
            part.reshape(port.shape) for part, port in zip(np.split(values, np.cumsum(sizes)), ports, strict=False)
        ]
        label = table.number(line, label_column, cells[label_column]) if labels and label_column is not None else None
        yield Record(arrays, None if label is None else np.array(label))
