"""Supplies what firmware would, so that a standalone program can be linked and run by itself."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from qpipe import targets
from qpipe.c_api import literals
from qpipe.worker.pte import support
from qpipe.worker.pte.support import StandInDriver

_WEIGHTS = """#include <stdint.h>

__attribute__((aligned(16))) static const uint8_t file[] = {{
{rows}
}};

const void* {symbol}_weights_file(void) {{ return file; }}
"""


def driver_for(delegates: Iterable[str]) -> StandInDriver | None:
    """Gives the driver that a program with these delegates calls."""
    kinds = (id for id in delegates if targets.delegate_kind(id).has_streams)
    return next((support.for_delegate(id).driver() for id in kinds), None)


def completed(files: Sequence[Path], symbol: str, driver: StandInDriver | None, folder: Path) -> list[str | Path]:
    """Gives a compiler's arguments for a program's files and for the rest, which it writes into `folder`."""
    arguments: list[str | Path] = [file for file in files if file.suffix == ".c"]
    for weights in (file for file in files if file.suffix == ".bin"):
        arguments.append(array := folder.absolute() / "weights-file.c")
        array.write_text(_WEIGHTS.format(rows=literals.byte_rows(weights.read_bytes()), symbol=symbol))
    return [*arguments, f"-I{driver.folder}", *driver.folder.glob("*.c")] if driver else arguments
