"""Records which samples count towards a score, and finds their labels."""

import json
from collections.abc import Sequence
from pathlib import Path

from qpipe.facts import FORWARD, Port, places
from qpipe.worker.frontend.data.series import Series

_ROWS = "scored.json"


def place(folder: Path, method: str) -> Path:
    return folder / f"labels-{method}"


def save_rows(folder: Path, rows: dict[str, list[int]]) -> None:
    (folder / _ROWS).write_text(json.dumps(rows))


def scored(
    folder: Path, results: Series, outputs: list[Port], method: str = FORWARD, rows: Sequence[int] | None = None
) -> tuple[Series, Series]:
    """Selects a method's results for the samples in a folder that count, and their labels, which may be empty.

    If the results are for only some of the samples, `rows` gives their numbers.
    """
    numbers = {row: number for number, row in enumerate(json.loads((folder / _ROWS).read_bytes())[method])}
    counted = {at: numbers[row] for at, row in enumerate(rows or range(len(results))) if row in numbers}
    labels = Series(place(folder, method))
    return results.select(counted, places(outputs, method)), labels.select(counted.values() if labels else ())


def further(folder: Path) -> list[str]:
    """Lists the methods besides `forward` that have labels."""
    return [x for x in json.loads((folder / _ROWS).read_bytes()) if x != FORWARD and Series(place(folder, x))]
