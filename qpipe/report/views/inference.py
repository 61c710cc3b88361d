"""Shows a program's outputs for `qpipe run`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from rich.text import Text

from qpipe.facts.numerics import InferenceFacts
from qpipe.report.views import terminal

_SHOWN = 10


@dataclass(frozen=True)
class Inference:
    facts: InferenceFacts
    outputs: dict[str, Any]
    """Each is an array whose first axis counts samples, or a list of arrays if their shapes differ."""
    saved: Path | None

    def document(self) -> dict[str, Any]:
        outputs = {name: list(map(_for_json, samples)) for name, samples in self.outputs.items()}
        return {"format": 1, "samples": self.facts.samples, "engines": self.facts.engines, "outputs": outputs}

    def render(self) -> Text:
        rows: list[tuple[object, ...]] = [("sample", "output", "argmax", "values")]
        for index in range(min(self.facts.samples, _SHOWN)):
            for name, array in self.outputs.items():
                values = array[index].ravel()
                shown = " ".join(f"{value:.4g}" for value in values[:12].tolist())
                rows.append((index, name, values.argmax(), f"{shown} ..." if values.size > 12 else shown))
        if self.saved:
            rest = f"; saved to {self.saved}"
        else:
            rest = "; --out saves them all" if self.facts.samples > _SHOWN else ""
        footer = f"\n{terminal.plural(self.facts.samples, 'sample')}, run by {' and '.join(self.facts.engines)}{rest}"
        return terminal.table(rows, header=True).append(footer)


def _for_json(values: Any) -> Any:
    return np.where(np.isfinite(values), values, None).tolist()  # type: ignore[call-overload]
