"""Labels the files in a folder of samples, and chooses the order in which they are read."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from qpipe.cache.files import visible_folders
from qpipe.errors import UsageError, listing
from qpipe.worker.frontend.data import selection
from qpipe.worker.frontend.data.csv_file import CsvFile
from qpipe.worker.frontend.data.query import Query

T = TypeVar("T")


def labels(folder: Path, files: list[Path], query: Query) -> dict[Path, int]:
    """Finds each file's class, in the file of labels or else from its class folder."""
    if isinstance(query.data.labels, Path):
        names, known = _from_table(query.data.labels, folder, files, query)
    else:
        names = {file: _top(file, folder) for file in files}
        if loose := [file for file in files if not names[file]]:
            hint = "put each in a folder named after its class, or name a .csv file of labels, or remove `labels:`"
            raise UsageError(f"{loose[0].name} is in no class folder", hint=hint)
        # An empty folder keeps its number, or every class after it would get its neighbour's.
        known = {child.name for child in visible_folders(folder) if child.parent == folder}
    if all(name.isdecimal() for name in names.values()):
        query.classes = sorted(set(names.values()), key=int)
        return {file: int(name) for file, name in names.items()}
    query.classes = sorted(known)
    numbers = {name: index for index, name in enumerate(query.classes)}
    return {file: numbers[name] for file, name in names.items()}


def by_class(folder: Path, files: list[Path], classes: dict[Path, int]) -> list[list[Path]]:
    """Groups files by the folder that each is in, and by its label if that comes from a file."""
    groups: dict[tuple[str, int], list[Path]] = {}
    for file in files:
        groups.setdefault((_top(file, folder), classes.get(file, 0)), []).append(file)
    return [groups[key] for key in sorted(groups)]


def shares(groups: list[list[Path]], most: int) -> list[list[Path]]:
    """Picks at most `most` files: equally many from each group, and from all over it."""
    groups = [groups[at] for at in selection.spread(len(groups), most)]
    turns = in_turns([number] * len(group) for number, group in enumerate(groups))
    counts = Counter(itertools.islice(turns, most))
    return [[group[at] for at in selection.spread(len(group), counts[number])] for number, group in enumerate(groups)]


def in_turns(groups: Iterable[Iterable[T]]) -> Iterator[T]:
    return (item for turn in itertools.zip_longest(*groups) for item in turn if item is not None)


def _top(file: Path, folder: Path) -> str:
    return file.relative_to(folder).parts[0] if file.parent != folder else ""


def _from_table(path: Path, folder: Path, files: list[Path], query: Query) -> tuple[dict[Path, str], set[str]]:
    """Reads the name of each file's class from a table, and all the classes that the table has."""
    table, spellings = CsvFile(path, 2), dict[str, list[Path]]()
    for file in files:
        relative = file.relative_to(folder)
        paths = relative, Path(folder.name, relative), Path(file.name), file
        for spelling in {x.as_posix() for whole in paths for x in (whole, whole.with_suffix(""))}:
            spellings.setdefault(spelling, []).append(file)

    def named(cell: str) -> list[Path]:
        return spellings.get(cell.replace("\\", "/").removeprefix("./"), [])

    rows = [row for row in table.rows if len(row.cells) >= table.width or any(map(named, row.cells))]
    rows += [row for row in table.comments if named(row.cells[0])]  # such as #1.png
    if rows and (query.data.header if query.data.header is not None else not any(map(named, rows[0].cells))):
        table.header = rows.pop(0).cells
    if query.data.columns:
        pair = table.columns(query.data.columns)
    else:
        pair = [at for at in range(table.width) if table.header[at : at + 1] != [""]]  # but for a row index
        pair.sort(key=lambda at: -len({file for row in rows for file in named(table.cell(row, at))}))
    if len(pair) != 2:
        example = query.how_to_say("columns", [table.title(0), table.title(table.width - 1)])
        raise UsageError(
            f"{table.name} needs a column of file names and one of labels", hint=f"name them, as in {example}"
        )

    names: dict[Path, str] = {}
    for row in rows:
        name, label = (table.cell(row, at) for at in pair)
        if len(named(name)) > 1:
            raise table.fail(row, f'"{name}" could be any of {listing(x.relative_to(folder) for x in named(name))}')
        if not re.fullmatch(r"\d+|.*[^\d.,+-].*", label):
            raise table.fail(row, f'the label "{label}" is neither a name nor a whole number from 0')
        if any(names.setdefault(file, label) != label for file in named(name)):
            raise table.fail(row, f'"{name}" has another label further up')
    if missing := [file.relative_to(folder) for file in files if file not in names]:
        raise UsageError(f"{table.name} has no label for {listing(missing, 4)}")
    _require_one_spelling(known := {table.cell(row, pair[1]) for row in rows}, table.name)
    return names, known


def _require_one_spelling(classes: set[str], where: str) -> None:
    """Refuses a stray spelling, which would be a class of its own and shift the numbers of those after it."""
    if 0 < len(words := sorted(name for name in classes if not name.isdecimal())) < len(classes):
        raise UsageError(f'{where} has class numbers, and the label "{words[0]}"', hint="use numbers or names for all")
    first: dict[str, str] = {}
    for name in words:
        plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if first.setdefault(plain, name) != name:
            hint = "spell each class in one way; if these are two, give class numbers"
            raise UsageError(f'{where} has both the labels "{first[plain]}" and "{name}"', hint=hint)
