"""Which samples count towards a score, and their labels."""

import json
from pathlib import Path

from qpipe.worker.frontend.data.series import Series

LABELS = "labels"
_ROWS = "scored.json"


def save_rows(folder: Path, rows: list[int]) -> None:
    (folder / _ROWS).write_text(json.dumps(rows))


def scored(folder: Path, results: Series) -> tuple[Series, Series]:
    """Those of the results for a folder's samples that count, and their labels. There may be no labels."""
    rows = [row for row in json.loads((folder / _ROWS).read_bytes()) if row < len(results)]
    labels = Series(folder / LABELS)
    return results.select(rows), labels.select(range(min(len(rows), len(labels))))
