"""Ethos-U55, U65 and U85, through Vela."""

import csv
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, chdir, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from ethosu.vela.errors import VelaError
from executorch.backends.arm.arm_vela import VelaCompileResult, vela_compile
from executorch.backends.arm.ethosu import EthosUBackend, EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.quantizer import EthosUQuantizer
from executorch.backends.cortex_m.passes.replace_quant_nodes_pass import ReplaceQuantNodesPass
from executorch.exir import EdgeProgramManager
from torch.export import ExportedProgram

from qpipe.errors import StageError, UsageError
from qpipe.facts.program import Estimate
from qpipe.jobs import VelaSettings
from qpipe.spec.reader import decode
from qpipe.worker.backends.base import Compiled, Hooks
from qpipe.worker.backends.tosa import Tosa
from qpipe.worker.console import captured

_CONFIG = "vela.ini"


class EthosU(Tosa):
    delegate = "EthosUBackend"
    quantizer_class = EthosUQuantizer
    partitioner_class = EthosUPartitioner

    def compile_spec(self) -> Any:
        """Before Vela, all NPUs with one TOSA specification are alike."""
        return EthosUCompileSpec("ethos-u55-128" if "+u55" in (self.profile.tosa or "") else "ethos-u85-256")

    def stopping_at_tosa(self) -> AbstractContextManager[object]:
        # Private, and the only seam between the backend's own checks and Vela.
        return mock.patch.object(EthosUBackend, "_compile_tosa_flatbuffer", lambda graph, _: VelaCompileResult(graph))

    def lower(self, program: ExportedProgram, hooks: Hooks) -> EdgeProgramManager:
        return super().lower(program, hooks).transform([ReplaceQuantNodesPass()])

    def compile_options(self, vela: VelaSettings | None, folder: Path) -> dict[str, str]:
        assert vela
        if vela.config:
            (folder / _CONFIG).write_text(decode(vela.config.read_bytes(), vela.config.name))
        config = _CONFIG if vela.config else None
        spec = EthosUCompileSpec(vela.accelerator, vela.system_config, vela.memory_mode, vela.flags, config)
        return {"compile_flags": " ".join(spec.compiler_flags), "target": vela.accelerator}

    @staticmethod
    def compile(graph: bytes, options: dict[str, str], folder: Path) -> Compiled:
        with vela(graph, options["compile_flags"].split(" "), folder) as (blob, results):
            summary = next(csv.DictReader(next(results.glob("*_summary_*.csv")).read_text().splitlines()))
            with np.load(results / "out_vela.npz") as raw:
                fast_scratch = int(raw["scratch_fast_size"])

        def used(*memories: str) -> int:
            return round(sum(float(summary[f"{memory}_memory_used"]) for memory in memories) * 1024)

        estimate = Estimate(
            cycles=round(float(summary["cycles_total"])),
            macs=round(float(summary["nn_macs"])),
            sram_bytes=used("sram"),
            flash_bytes=used("on_chip_flash", "off_chip_flash"),
            dram_bytes=used("dram"),
            fast_scratch_bytes=fast_scratch,
        )
        return Compiled(blob, estimate)


@contextmanager
def vela(graph: bytes, flags: list[str], folder: Path) -> Iterator[tuple[bytes, Path]]:
    """The blob, and the folder of Vela's reports. Paths are relative, since ExecuTorch splits them at spaces."""
    with tempfile.TemporaryDirectory() as work, chdir(work):
        if (folder / _CONFIG).exists():
            shutil.copyfile(folder / _CONFIG, _CONFIG)
        try:
            with captured() as output:
                blob = vela_compile(graph, list(flags), intermediate_path=".").processed_bytes
        except (SystemExit, VelaError, FileNotFoundError, RuntimeError) as error:
            lines = [line.strip() for line in output.getvalue().splitlines() if line.strip()]
            complaints = [x for x in lines if x.lower().startswith(("error", "warning")) and "deprecated" not in x]
            if isinstance(error, SystemExit) and error.code == 2:
                raise UsageError(f"Vela refuses its flags: {lines[-1]}", key=("target", "vela_flags")) from None
            cause = " ".join(complaints[-2:] or lines[-1:]) or str(error)
            raise StageError(f"Vela cannot compile the graph: {cause}", hint="build.log has Vela's output") from None
        finally:
            sys.stdout.write(output.getvalue())
        yield blob, Path(work, "output")
