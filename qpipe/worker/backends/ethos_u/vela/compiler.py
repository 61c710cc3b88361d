"""Compiles a TOSA graph with Vela, twice: it has been seen to put bytes of its heap into a blob."""

import csv
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self
from unittest import mock
from xml.etree import ElementTree

import numpy as np
from executorch.backends.arm import arm_vela

from qpipe.errors import StageError, UsageError
from qpipe.facts.program import Estimate
from qpipe.worker.backends.ethos_u.interpreter import Interpreter
from qpipe.worker.backends.ethos_u.interpreter.blob import Blob
from qpipe.worker.backends.ethos_u.interpreter.editing import with_safe_blockdep
from qpipe.worker.backends.ethos_u.interpreter.hazards import EarlyStart
from qpipe.worker.backends.ethos_u.vela.process import BAD_FLAGS, HEAPS, LOG, SEE_LOG, VelaProcess
from qpipe.worker.process import share

CONFIG = "vela.ini"

_PROCESSES = tuple(map(VelaProcess, HEAPS))
_ASIDE = VelaProcess(HEAPS[0])


@dataclass(frozen=True)
class Stream:
    blob: bytes
    estimate: Estimate
    other_blob: bytes
    """This blob comes from another filling of Vela's heap."""
    log: str

    @cached_property
    def interpreter(self) -> Interpreter:
        return Interpreter(Blob.read(self.blob), self.estimate.fast_scratch_bytes)

    @property
    def early_starts(self) -> list[EarlyStart]:
        return [hazard for hazard in self.interpreter.hazards if isinstance(hazard, EarlyStart)]

    def with_lowered_blockdep(self) -> Self:
        blob = with_safe_blockdep(self.blob, self.early_starts)
        return replace(self, blob=blob, other_blob=blob)


@dataclass(frozen=True)
class Vela:
    flags: list[str]
    folder: Path
    """The configuration file is here, if the flags name one."""

    @classmethod
    def of(cls, compile_specs: dict[str, str], folder: Path) -> Self:
        return cls(compile_specs.get("compile_flags", "").split(" "), folder)

    def compile(self, graph: bytes) -> Stream:
        with self.compiling(graph) as result:
            return result()

    def compiling(self, graph: bytes) -> AbstractContextManager[Callable[[], Stream]]:
        """Yields a function that waits for the stream. It has to be called before another graph is compiled."""
        return self._streaming(graph, _PROCESSES)

    def estimate(self, graph: bytes) -> Stream:
        """Compiles only once, which is enough for the figures of a stream that will not ship."""
        with self.estimating(graph) as result:
            return result()

    def estimating(self, graph: bytes) -> AbstractContextManager[Callable[[], Stream]]:
        """Estimates while other graphs are compiled, and yields a function that waits for the stream."""
        return self._streaming(graph, [_ASIDE])

    def operations(self, graph: bytes) -> list[tuple[str, str, int]]:
        """Lists each operation's kind, the tensor that it is named after, and its cycles."""
        with self._started(graph, [*self.flags, "--verbose-performance"], _PROCESSES[:1]) as (folder,):
            _require_success([folder], _PROCESSES[:1])
            tables = (csv.DictReader(file.read_text().splitlines()) for file in folder.glob("output/*per-layer.csv"))
            return [(x["NNG Operator"], x["Name"], round(float(x["Op Cycles"]))) for table in tables for x in table]

    def allocations(self, graph: bytes) -> str:
        """Gives the text in which Vela says where and when each tensor lies."""
        with self._started(graph, [*self.flags, "--verbose-allocation"], _PROCESSES[:1]) as (folder,):
            _require_success([folder], _PROCESSES[:1])
            return _log(folder)

    def sources(self, graph: bytes) -> dict[int, int]:
        """Maps the offset of each operator's last command to that operator's index in its block."""
        with self._started(graph, [*self.flags, "--enable-debug-db"], _PROCESSES[:1]) as (folder,):
            _require_success([folder], _PROCESSES[:1])
            return _sources(folder / "output" / "out_debug.xml")

    @contextmanager
    def _streaming(self, graph: bytes, processes: Sequence[VelaProcess]) -> Iterator[Callable[[], Stream]]:
        def result() -> Stream:
            _require_success(folders, processes)
            blobs = [_packed(graph, folder) for folder in folders]
            return Stream(blobs[0], _estimate(folders[0] / "output"), blobs[-1], _log(folders[0]))

        with self._started(graph, self.flags, processes) as folders:
            yield result

    @contextmanager
    def _started(self, graph: bytes, flags: list[str], processes: Sequence[VelaProcess]) -> Iterator[list[Path]]:
        with tempfile.TemporaryDirectory() as work:
            folders = [Path(work, str(index)) for index in range(len(processes))]
            for process, folder in zip(processes, folders, strict=True):
                folder.mkdir()
                (folder / "out.tosa").write_bytes(graph)
                if (self.folder / CONFIG).exists():
                    shutil.copyfile(self.folder / CONFIG, folder / CONFIG)
                process.start(folder, [*flags, "--output-dir=output", "out.tosa"])
                if share.cores == 1:
                    process.finish()
            try:
                yield folders
            finally:
                for process in processes:  # before its folder goes
                    process.finish()


def _require_success(folders: list[Path], processes: Sequence[VelaProcess]) -> None:
    for failure, folder in zip([process.finish() for process in processes], folders, strict=True):
        if failure or not (folder / "output" / "out_vela.npz").exists():
            raise _explained(failure or SEE_LOG, _log(folder))


def _log(folder: Path) -> str:
    return (folder / LOG).read_text(errors="replace") if (folder / LOG).exists() else ""


def _packed(graph: bytes, folder: Path) -> bytes:
    """Has ExecuTorch pack what Vela left in the folder. It does so only in the function that also runs Vela."""
    with mock.patch.object(arm_vela.vela, "main"):
        return bytes(arm_vela.vela_compile(graph, [], intermediate_path=str(folder)).processed_bytes)


def _explained(failure: str, log: str) -> Exception:
    sys.stdout.write(log)
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    if failure == BAD_FLAGS:
        return UsageError(f"Vela refuses its flags: {' '.join(lines[-1:])}", key=("target", "vela_flags"))
    complaints = [x for x in lines if x.lower().startswith(("error", "warning")) and "deprecated" not in x]
    cause = " ".join(complaints[-2:] or lines[-1:]) if failure == SEE_LOG else failure
    return StageError(f"Vela cannot compile the graph: {cause}", hint="build.log has Vela's output")


def _estimate(reports: Path) -> Estimate:
    summary = next(csv.DictReader(next(reports.glob("*_summary_*.csv")).read_text().splitlines()))
    with np.load(reports / "out_vela.npz") as raw:
        fast_scratch = int(raw["scratch_fast_size"])

    def used(*memories: str) -> int:
        return round(sum(float(summary[f"{memory}_memory_used"]) for memory in memories) * 1024)

    return Estimate(
        cycles=round(float(summary["cycles_total"])),
        macs=round(float(summary["nn_macs"])),
        sram_bytes=used("sram"),
        flash_bytes=used("on_chip_flash", "off_chip_flash"),
        dram_bytes=used("dram"),
        fast_scratch_bytes=fast_scratch,
    )


def _sources(debug_database: Path) -> dict[int, int]:
    tables = {
        table.get("name"): list(csv.DictReader((table.text or "").strip().splitlines()))
        for table in ElementTree.parse(debug_database).iter("table")
    }
    indices = {row["id"]: int(row["ext_key"]) for row in tables["source"] if row["ext_key"].isdigit()}
    by_optimised = {row["id"]: indices[row["source_id"]] for row in tables["optimised"] if row["source_id"] in indices}
    known = (row for row in tables["queue"] if row["optimised_id"] in by_optimised)
    return {int(row["offset"]): by_optimised[row["optimised_id"]] for row in known}
