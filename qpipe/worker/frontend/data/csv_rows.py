"""Cuts the text of a CSV file into rows and cells, so that no sample is lost to a quotation mark or a hash sign.

`csv.Sniffer` cannot choose the delimiter: it takes a decimal comma for one, and fails on a title or a single column.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)
_COMMENT = re.compile(r"```|#(?!#+$|N/A$|[A-Z/0]+[!?]$)")
"""A spreadsheet's errors, such as #DIV/0!, are cells."""
_NAME = re.compile(r"#|[^\W\d]\S*")


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    cells: list[str]
    """Empty cells at the end are left out."""
    written: int
    """The line has this many cells, the empty ones included."""


@dataclass
class Rows:
    """Sorts the rows that are not empty into content and comments."""

    content: list[Row] = field(default_factory=list)
    comments: list[Row] = field(default_factory=list)
    in_doubt: list[Row] = field(default_factory=list)
    """These comments could also be samples whose first cell begins with a hash sign."""
    header: Row | None = None
    """A comment may name the columns, as `numpy.savetxt` writes it."""


def is_number(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell.replace(",", ".")))


def parse(lines: list[str], elements: int) -> Rows:
    """Parses a file in which a sample has `elements` numbers."""
    rows = list(_rows(lines, _delimiter(lines, elements), elements))
    if not any(_COMMENT.match(row.cells[0]) for row in rows):
        return Rows(rows)
    return _with_comments(rows, lines, elements)


def _numbers(cells: Iterable[str]) -> int:
    return sum(map(is_number, cells))


def _delimiter(lines: list[str], elements: int) -> str:
    """Picks the first delimiter that gives the last lines enough cells. The comma is late, as it may be decimal."""
    tail = [line for line in lines if line.strip() and not line.startswith("# ")][-20:] or lines[-20:]
    tail = [line for line in tail if re.search(r"\d", line)]
    for enough in (max(2, elements), 2):
        for delimiter in "\t;|, ":
            if sum(len(row.cells) >= enough for row in _rows(tail, delimiter, elements)) * 2 > len(tail):
                return delimiter
    return ","


def _rows(lines: list[str], delimiter: str, elements: int) -> Iterator[Row]:
    """Splits lines into cells. A quoted cell may span lines, but a quotation that would swallow a sample is text."""

    def unquoted(line: str) -> list[str]:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True, quoting=csv.QUOTE_NONE), [])
        return [cell.strip().strip('"') for cell in cells]

    def is_sample(cells: list[str]) -> bool:
        return _numbers(map(str.strip, cells)) >= elements

    start = 0
    while start < len(lines):
        rest = (f"{lines[at]}\n" for at in range(start, len(lines)))
        reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True)
        try:
            cells = next(reader)
        except csv.Error:  # a quotation that is never closed outgrows the limit on a cell
            cells = []
            if not any(map(is_sample, map(unquoted, lines[start : start + reader.line_num]))):
                raise
        spanned = lines[start : start + reader.line_num]
        if len(spanned) > 1 and sum(map(is_sample, map(unquoted, spanned))) > is_sample(cells):
            cells, spanned = unquoted(spanned[0]), spanned[:1]
        cells = [cell.strip().replace("\N{MINUS SIGN}", "-") for cell in cells]
        written = len(cells)
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield Row(start + 1, cells, written)
        start += len(spanned)


def _with_comments(rows: list[Row], lines: list[str], elements: int) -> Rows:
    """Takes a row that begins with a hash sign for a comment, unless the rest of it is like the samples around it."""
    plain = [row for row in rows if not _COMMENT.match(row.cells[0])]
    samples = [row for row in plain if _numbers(row.cells) >= elements]
    widths = Counter(row.written for row in samples or [x for x in rows if _numbers(x.cells) >= elements])
    width = max(widths, key=widths.__getitem__, default=0)
    top = next((row for row in plain if row.written == width), None)
    header_line = top.line if top and not _numbers(top.cells) else 0
    usual = {_pattern(row.cells[0]) for row in samples}
    found = Rows()
    for row in rows:
        name = row.cells[0].removeprefix("#").strip()
        is_alike = row.written == width and row.line > header_line and _numbers(row.cells[1:]) >= max(1, elements // 2)
        is_remark = not name or (re.match(r"#\s+\D", row.cells[0]) and _pattern(name) not in usual)
        is_preamble = top and row.line < top.line and not name[:1].isdecimal()
        if not _COMMENT.match(row.cells[0]) or (is_alike and lines[row.line - 1].lstrip().startswith('"')):
            found.content.append(row)
        elif not is_alike or is_remark:
            found.comments.append(row)
        elif is_preamble or usual & {_pattern(name), _pattern("0")}:
            found.comments.append(row)
            found.in_doubt.append(row)
        else:
            found.content.append(row)
    if found.content and _numbers(found.content[0].cells) >= elements:
        above = [row for row in found.comments if row.line < found.content[0].line]
        found.header = _as_header(above[-1], len(found.content[0].cells)) if above else None
    return found


def _pattern(cell: str) -> str:
    """Reduces a cell to a pattern that is the same for all numbers, and for all dates of one format."""
    return "0" if is_number(cell) else re.sub(r"\d+", "0", cell)


def _as_header(comment: Row, width: int) -> Row | None:
    first, *names = comment.cells
    if first != "#" or len(names) < width:
        names.insert(0, first.removeprefix("#").strip() or first)
    is_header = len(names) == width > 1 and all(map(_NAME.fullmatch, names))
    return replace(comment, cells=names, written=width) if is_header else None
