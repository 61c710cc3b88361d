"""Which samples count towards a score, and their labels."""

import json
from pathlib import Path

from qpipe.facts import FORWARD, Port, places
from qpipe.worker.frontend.data.series import Series

_ROWS = "scored.json"


def place(folder: Path, method: str) -> Path:
    """Of a method's labels."""
    return folder / f"labels-{method}"


def save_rows(folder: Path, rows: dict[str, list[int]]) -> None:
    (folder / _ROWS).write_text(json.dumps(rows))


def scored(folder: Path, results: Series, outputs: list[Port], method: str = FORWARD) -> tuple[Series, Series]:
    """Those of a method's results for a folder's samples that count, and their labels. There may be no labels."""
    rows = [row for row in json.loads((folder / _ROWS).read_bytes())[method] if row < len(results)]
    labels = Series(place(folder, method))
    return results.select(rows, places(outputs, method)), labels.select(range(min(len(rows), len(labels))))


def further(folder: Path) -> list[str]:
    """The methods besides `forward` that have labels."""
    return [x for x in json.loads((folder / _ROWS).read_bytes()) if x != FORWARD and Series(place(folder, x))]
