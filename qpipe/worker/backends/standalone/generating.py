"""Generates a program's C, links it for its core, and measures that firmware."""

import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from qpipe import c_api
from qpipe.c_api.names import Naming
from qpipe.cache.keys import digest
from qpipe.errors import StageError
from qpipe.facts import places
from qpipe.facts.firmware import Firmware
from qpipe.facts.model import LowerFacts
from qpipe.facts.numerics import FeedFacts
from qpipe.facts.program import CompiledStreams, ProgramFacts
from qpipe.facts.signature import ProgramSignature
from qpipe.host import clang
from qpipe.jobs import DELEGATES, HOST_LIBRARY, PROGRAM, SOURCES, Generate
from qpipe.spec.sections import FirmwareSpec
from qpipe.targets.base import NpuSetting
from qpipe.worker.backends.standalone import joining
from qpipe.worker.backends.standalone.describing import describe
from qpipe.worker.backends.standalone.device import cpus, linking, measuring
from qpipe.worker.backends.standalone.joining import MethodGraph
from qpipe.worker.backends.standalone.kernels.stage import CoreModel
from qpipe.worker.backends.standalone.output import SourceWriter
from qpipe.worker.backends.standalone.program import Tuning, compile_program
from qpipe.worker.backends.tosa.graph import Graph
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.ir import eager
from qpipe.worker.pte.file import Pte
from qpipe.worker.pte.support import Failed
from qpipe.worker.quantize import interface
from qpipe.worker.runtime import harness, machine
from qpipe.worker.runtime.c_program import entry_points

ELF = "firmware.elf"


def generate(job: Generate, out: Path) -> ProgramFacts:
    lowered, has_qemu = job.lower.facts(LowerFacts), bool(job.qemu)
    compiled = job.streams.facts(CompiledStreams).program if job.streams else None
    graphs = joining.join(Pte(((job.streams or job.lower).folder / PROGRAM).read_bytes()), lowered, compiled)
    if job.streams and compiled and compiled.estimates:  # later steps run the streams, and ask Vela about their graphs
        shutil.copyfile(job.streams.folder / PROGRAM, out / PROGRAM)
        shutil.copytree(job.streams.folder / DELEGATES, out / DELEGATES)
    for number, graph in enumerate(graphs):
        graph_file(out, number).write_bytes(Graph((graph.reference,)).serialized())
    # A program has only kernels that the build can run.
    isa = "dsp" if job.isa == "mve" and not has_qemu else job.isa
    tuning = Tuning(CoreModel(job.core, isa), job.optimise, separates_weights=job.firmware.weights == "separate")
    facts = _built(job, graphs, tuning, out)
    # Only a run shows the stack, and so what a budget leaves for the arena. Another program has another stack.
    limit = facts.arena_bytes if job.optimise != "size" else 0
    while facts.arena_bytes <= limit and (room := _room_for_arena(job, facts)) < facts.arena_bytes:
        facts = _built(job, graphs, replace(tuning, arena_bytes=(limit := room)), out)
    return facts.model_copy(update={"repairs": compiled.repairs if compiled else []})


def _room_for_arena(job: Generate, facts: ProgramFacts) -> int:
    budgets = (job.most_ram, 0), (job.most_total_ram, facts.runtime_ram_bytes)
    for_tensors = min((most - rest for most, rest in budgets if most is not None), default=facts.ram_bytes)
    return for_tensors - facts.fast_scratch_bytes


def _built(job: Generate, graphs: Sequence[MethodGraph], tuning: Tuning, out: Path) -> ProgramFacts:
    lowered, cpu = job.lower.facts(LowerFacts), cpus.choose(job.core, job.isa, has_qemu=bool(job.qemu))
    fed = job.feeds.facts(FeedFacts) if job.feeds else None
    generated = GeneratedProgram(graphs, lowered, job.naming, fed, job.target, job.firmware, tuning, job.npu)
    facts, symbol = generated.facts, job.naming.symbol
    driver = harness.driver_for(x.backend for x in facts.delegates)
    sources = harness.completed(generated.write(out / SOURCES), symbol, driver, out)
    roots = entry_points(symbol, lowered, has_weights_file=tuning.separates_weights)
    with ThreadPoolExecutor() as threads:
        on_host = threads.submit(machine.compile_for_host, sources, out / HOST_LIBRARY)
        image = linking.link(sources, cpu, job.c_compiler, roots, symbol)
        (out / ELF).write_bytes(image.elf)
        try:
            with measuring.emulator_for(image, cpu, facts) as emulator:
                inputs = encoded(Series(job.samples.folder / "inputs")[0], lowered)
                facts = measuring.measured(facts, emulator, job.core, inputs)
        except Failed as failure:
            raise StageError(f"the firmware does not run on the emulator: {failure}") from None
        on_host.result()
    assert facts.firmware
    tools = {
        "compiler": job.compiler_version or clang.version(*clang.command()),
        "cpu": cpu.name,
        "lacks_qemu": job.isa == "mve" and not job.qemu,
    }
    generated.facts = facts.model_copy(update={"firmware": facts.firmware.model_copy(update=tools)})
    generated.write(out / SOURCES)  # whose header now has the measured RAM
    return generated.facts


class GeneratedProgram:
    """Holds a program's C."""

    def __init__(
        self,
        graphs: Sequence[MethodGraph],
        signature: ProgramSignature,
        naming: Naming,
        fed: FeedFacts | None,
        target: str,
        settings: FirmwareSpec,
        tuning: Tuning,
        npu: NpuSetting | None = None,
    ) -> None:
        program = compile_program(graphs, signature, tuning)
        methods = [describe(program, method) for method in program.methods]
        has_npu = any(method.delegates for method in methods)
        self._writer = writer = SourceWriter(program, naming, has_npu=has_npu, is_separate=tuning.separates_weights)
        self._signature, self._naming, self._fed = signature, naming, fed
        self._settings = {"target": {"name": target}, "firmware": settings, "npu": npu if has_npu else None}
        firmware = Firmware(
            symbol=naming.symbol,
            files=writer.files,
            needs_libm=writer.needs_libm,
            needs_driver=has_npu,
            weights_file=writer.weights_file,
        )
        self.facts = self._bare = ProgramFacts(
            sha256="", bytes=0, methods=methods, constants={}, without_kernel=[], overlay=has_npu, firmware=firmware
        )
        # The digest is of the text without any figures, so that it is the same whichever compiler measures them.
        texts = {name: digest(content) for name, content in self._contents().items()}
        self.facts = self._bare.model_copy(update={"sha256": digest(texts)})

    def _contents(self) -> dict[str, bytes]:
        bare, own = (c_api.describe(self._naming, x, self._signature, self._fed) for x in (self._bare, self.facts))
        return self._writer.render(own | self._settings, bare | self._settings)

    def write(self, folder: Path) -> list[Path]:
        """Writes all files, and lists them."""
        folder.mkdir(exist_ok=True)
        for name, content in (contents := self._contents()).items():
            (folder / name).write_bytes(content)
        return [folder.absolute() / name for name in contents]


def graph_file(folder: Path, number: int) -> Path:
    return folder / f"{number}.tosa"


def encoded(sample: eager.Sample, signature: ProgramSignature) -> dict[str, list[bytes]]:
    """Gives the raw inputs of each method."""
    inputs = [x.numpy().tobytes() for x in interface.encode(sample, signature.inputs)]
    return {method: [inputs[at] for at in places(signature.inputs, method)] for method in signature.methods}
