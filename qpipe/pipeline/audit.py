"""Reads and runs a .pte that may have come from anywhere."""

import struct
from pathlib import Path
from typing import Any

from qpipe import jobs, targets
from qpipe.errors import StageError, UsageError
from qpipe.facts.program import ProgramFacts
from qpipe.host import disk
from qpipe.pipeline.session import Session

_READ_SECONDS = 60


def read(path: Path, session: Session) -> ProgramFacts:
    _require_header(path)

    def watch(seconds: float) -> None:
        if seconds > _READ_SECONDS:
            raise StageError("reading it does not end")

    try:
        return session.run(jobs.Read(pte=path), "read", watch=watch).artifact.facts(ProgramFacts)
    except disk.Full:
        raise
    except StageError as error:
        raise UsageError(f"{path.name} is a damaged ExecuTorch program ({error.message})") from None


def _require_header(path: Path) -> None:
    """Catches the common mistakes without starting the toolchain."""
    try:
        if path.exists() and not path.is_file():
            raise UsageError(f"{path.name} is not a file")
        with path.open("rb") as file:
            header, size = file.read(40), path.stat().st_size
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if not header:
        raise UsageError(f"{path.name} is empty")
    if header[4:6] != b"ET":
        kinds = {b"TFL3": "a TFLite model", b"BP08": "a bundled program", b"TOSA": "a TOSA graph"}
        kind = f"{kinds[header[4:8]]}, " if header[4:8] in kinds else ""
        raise UsageError(f"{path.name} is {kind}not an ExecuTorch program")
    needed = 40
    if header[8:10] == b"eh" and len(header) == 40:
        length, program, segments_start, segments = struct.unpack_from("<I3Q", header, 12)
        needed = max(program, segments_start + segments if length >= 32 else 0)
    if size < needed:
        raise UsageError(f"{path.name} is truncated: it has {size:,} bytes of at least {needed:,}")


def with_streams_run(path: Path, program: ProgramFacts, session: Session) -> ProgramFacts:
    if not any(targets.delegate_kind(delegate.backend).has_streams for delegate in program.delegates):
        return program
    return session.run(jobs.Streams(pte=path, graphs=_graphs(path)), "verify").artifact.facts(ProgramFacts)


def _graphs(path: Path) -> Path | None:
    """Finds the delegates' TOSA graphs, which a build leaves beside the file."""
    folder = path.with_name(jobs.DELEGATES)
    return folder if folder.is_dir() else None


def execution(path: Path, program: ProgramFacts, session: Session) -> dict[str, Any]:
    """Returns the fields of a job that runs the file."""
    kinds = [targets.delegate_kind(delegate.backend) for delegate in program.delegates]
    native = targets.runs_natively(kinds)
    emulated = any(library and library.support for library in map(targets.kernel_library, program.operators))
    return {
        "pte": path,
        "graphs": None if native else _graphs(path),
        "shim": session.shim() if emulated or any(kind.runs_in != "runtime" for kind in kinds) else None,
        "native": native,
    }
