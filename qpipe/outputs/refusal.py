"""Records a refused build in its folder, or `qpipe diff` would take the previous build's report for the latest."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from qpipe.errors import QpipeError, StageError
from qpipe.outputs import publish
from qpipe.outputs.folder import Folder
from qpipe.pipeline import project
from qpipe.report.builds import LOG
from qpipe.report.documents import REJECTED, REPORT
from qpipe.spec import merging


@contextmanager
def while_building(out: Path, name: str) -> Iterator[None]:
    """Checks that the folder is free for this program, and records any error but a `StageError`, which has a log."""
    try:
        Folder(out, *publish.program_files(name)).require_free([REPORT, LOG])
        yield
    except (QpipeError, KeyboardInterrupt) as error:
        if not isinstance(error, StageError):
            _record(out, name, error)
        raise


@contextmanager
def while_loading(specs: Sequence[Path], settings: Iterable[str], out: Path | None) -> Iterator[None]:
    """Records an invalid spec. Several specs each have a folder under `out`, and none is built if one is invalid."""
    try:
        yield
    except QpipeError as error:
        for spec in specs:
            name = _name(spec, settings)
            _record(out if out and len(specs) == 1 else (out or Path("build")) / (name or spec.stem), name, error)
        raise


def _name(spec: Path, settings: Iterable[str]) -> str | None:
    """Reads the name from a spec that may be invalid. Returns None if it is not even YAML."""
    try:
        name = merging.apply_settings(merging.load(project.absolute(spec)), settings).child("name")
    except QpipeError:
        return None
    return spec.stem if name is None or name.value is None else str(name.value)


def _record(out: Path, name: str | None, error: BaseException) -> None:
    """Writes the error to a log, but only beside an earlier build of the same program."""
    with suppress(QpipeError, OSError, ValueError):
        folder = Folder(out, *(publish.program_files(name) if name else ()))
        if folder.lists(REPORT):
            folder.require_free([])
            log = f"the build did not finish: {str(error) or 'it was interrupted'}\n"
            publish.write(out, {f"{REJECTED}/{LOG}": log.encode(errors="replace")})
