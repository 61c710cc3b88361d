"""Reads a CSV file as people save it, and finds its title, its header and its numbers."""

import csv
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import dropwhile, pairwise
from pathlib import Path

from qpipe import limits
from qpipe.errors import Location, UsageError, suggest
from qpipe.text import decode, display
from qpipe.worker.frontend.data import csv_rows
from qpipe.worker.frontend.data.csv_rows import NUMBER, Row, is_number

SUFFIXES = (".csv", ".tsv")
_MISSING = re.compile(r"|#?n/?a|null|none|missing|[-?.]+|#.*", re.IGNORECASE)
_INTEGER = re.compile(r"[-+]?\d+")
_DECIMAL_COMMA = re.compile(r"[-+]?(\d*,(\d{1,2}|\d{4,})|0,\d+)(e[-+]?\d+)?", re.IGNORECASE)


def _text(path: Path) -> str:
    try:
        limits.TABLE_BYTES.require(path.stat().st_size, f"{path.name} has")
        raw = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path.name}: {error.strerror}") from None
    try:
        return decode(raw, path.name)
    except UsageError:  # spreadsheets on Windows save in this code page, and no number depends on it
        return decode(raw.decode("cp1252", errors="replace").encode(), path.name)


class CsvFile:
    """Holds the rows of a file in which a sample has at least `elements` cells."""

    def __init__(self, path: Path, elements: int) -> None:
        self.name, self._lines = display(path), _text(path).split("\n")
        try:
            self._parsed = csv_rows.parse(self._lines, elements)
        except csv.Error as error:
            raise UsageError(f"{path.name} is not a readable CSV file: {error}") from None
        self.rows, self.comments = self._parsed.content, self._parsed.comments
        self.header: list[str] = []
        widths = Counter(len(row.cells) for row in self.rows)
        self.width = max(widths, key=lambda width: (widths[width], width), default=0)

    def take_header(self, declared: bool | None, names: Collection[str], hint: str) -> None:
        """Leaves only samples in `rows`. `names` are those that the spec expects to find in a header."""
        if self._parsed.header and declared is not False:
            self.rows = [self._parsed.header, *self.rows]
        full = [row for row in self.rows if len(row.cells) >= self.width]
        last = full[-20:]
        numeric = [at for at in range(self.width) if any(is_number(row.cells[at]) for row in last[len(last) // 2 :])]

        def numbers(row: Row) -> int:
            return sum(is_number(row.cells[at]) for at in numeric if at < len(row.cells))

        def has_words(row: Row) -> bool:
            cells = row.cells if len(row.cells) < self.width else [row.cells[at] for at in numeric]
            return not all(is_number(cell) or _MISSING.fullmatch(cell) for cell in cells)

        start = next((at for at, row in enumerate(self.rows) if not has_words(row)), len(self.rows))
        wide = [row for row in self.rows[:start] if len(row.cells) >= self.width]
        asked = {name.casefold() for name in names if not is_number(name)}
        naming = (row for row in wide if asked.intersection(map(str.casefold, row.cells)))
        header = next(naming, None) or next((row for row in wide if not numbers(row)), None)
        first = wide[0] if wide else self.rows[start] if start < len(self.rows) else None
        if declared is False:
            header = None
        elif first and not header and (declared or self._is_header(first, bool(wide), hint)):
            header = first
        if not header:
            self.rows = self.rows[self.rows.index(first) :] if first else []
            return
        self.header, self.width = header.cells, len(header.cells)
        below = self.rows[self.rows.index(header) + 1 :]
        self.rows = list(dropwhile(lambda row: has_words(row) and not numbers(row), below))  # units

    def _is_header(self, row: Row, has_words: bool, hint: str) -> bool:
        """Judges a first row that has numbers in it. Only pandas's own 0, 1, 2 and so on are surely a header."""
        others = [other.cells for other in self.rows if other.line > row.line and len(other.cells) == len(row.cells)]
        numeric = [at for at, cell in enumerate(row.cells) if is_number(cell)]
        values, *below = ([_value(x[at]) for at in numeric if is_number(x[at])] for x in (row.cells, *others))
        is_whole = all(_INTEGER.fullmatch(row.cells[at]) for at in numeric)
        fractional = [at for at in numeric if others and not any(_INTEGER.fullmatch(x[at]) for x in others)]
        counts = is_whole and len(values) > 1 and values == list(range(len(values)))
        if counts and fractional and (len(values) > 2 or has_words or not row.cells[0]):
            return True
        is_numbering = is_whole and bool(fractional) and len(set(values)) == len(values) > 1
        if has_words or (others and (counts or is_numbering or _is_a_scale(values, below))):
            raise self.fail(row, "the first row could be a header, or a sample", hint)
        return False

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        """Maps each name in the header to its columns. The header has to be known by then."""
        positions: dict[str, list[int]] = {}
        for at, name in enumerate(self.header):
            positions.setdefault(name.casefold(), []).append(at)
        return positions

    def column(self, name: str) -> int:
        """Finds a column by its name, or else by its number from 1."""
        alike = self._positions.get(name.casefold(), [])
        found = [at for at in alike if self.header[at] == name] or alike
        if len(found) > 1:
            raise UsageError(f'{self.name} has {len(found)} columns named "{name}"', hint="give their numbers, from 1")
        if found:
            return found[0]
        if name.isdecimal() and 0 < int(name) <= self.width:
            return int(name) - 1
        hint = suggest(name, self.header) if self.header else f"with no header, they count from 1 to {self.width}"
        raise UsageError(f'{self.name} has no column "{name}"', hint=hint)

    def columns(self, names: list[str]) -> list[int]:
        found: list[int] = []
        for name in names:
            first, dots, last = name.partition("..")
            if dots and name not in self.header:
                found += range(self.column(first), self.column(last) + 1)
            else:
                found.append(self.column(name))
        return found

    def title(self, column: int) -> str:
        return (self.header[column] if self.header else "") or str(column + 1)

    def cell(self, row: Row, column: int) -> str:
        if len(row.cells) > self.width or row.written < self.width:
            raise self.fail(row, f"the row has {len(row.cells)} columns, not {self.width}")
        return row.cells[column] if column < len(row.cells) else ""

    def numbers(self, columns: list[int]) -> Iterator[list[float]]:
        if self._parsed.in_doubt and 0 not in columns:  # where the first cell is a value, it cannot have a hash sign
            hint = "put its first cell in quotation marks if it is a sample, or else remove it"
            raise self.fail(self._parsed.in_doubt[0], "the row could be a comment, or a sample", hint)
        has_commas = any(_DECIMAL_COMMA.fullmatch(self.cell(row, at)) for row in self.rows for at in columns)
        for row in self.rows:
            yield [self._number(row, at, has_commas) for at in columns]

    def _number(self, row: Row, column: int, has_commas: bool) -> float:
        cell = self.cell(row, column)
        if has_commas and "." in cell:
            raise self.fail(row, f'"{cell}" has a point, and other numbers have a decimal comma', "use one of them")
        if not NUMBER.fullmatch(plain := cell.replace(",", ".") if has_commas else cell):
            what = f'"{cell}", which is not a plain number' if cell else "nothing"
            hint = "write numbers like 1234.5, with no unit or grouping"
            raise self.fail(row, f"column {column + 1} holds {what}", hint)
        return float(plain)

    def fail(self, row: Row, message: str, hint: str | None = None) -> UsageError:
        where = Location(self.name, row.line, snippet=self._lines[row.line - 1][:100])
        return UsageError(message, hint=hint, location=where)


def _value(cell: str) -> float:
    return float(cell.replace(",", "."))


def _is_a_scale(values: list[float], below: list[list[float]]) -> bool:
    """Tells whether a row is sorted, as wavelengths or years are, and is unlike the rows below it."""

    def is_evenly_spaced(row: list[float]) -> bool:
        return len(row) > 2 and len({round(b - a, 9) for a, b in pairwise(row)}) == 1

    if len(values) < 2 or len(set(values)) < len(values) or sorted(values) not in (values, values[::-1]):
        return False
    peak = max((abs(x) for row in below for x in row), default=math.inf)
    return max(values) > 2 * peak or (is_evenly_spaced(values) and not is_evenly_spaced(below[0]))
