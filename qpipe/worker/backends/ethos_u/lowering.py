"""Lowers a graph for the Ethos-U55, U65 and U85, through Vela."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

from executorch.backends.arm.arm_vela import VelaCompileResult
from executorch.backends.arm.ethosu import EthosUBackend, EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.quantizer import EthosUQuantizer
from executorch.backends.cortex_m.passes.replace_quant_nodes_pass import ReplaceQuantNodesPass
from executorch.exir import EdgeProgramManager
from torch import Tensor

from qpipe.targets.base import CompilerSettings
from qpipe.text import decode
from qpipe.worker.backends.base import Compiled, Hooks, Partition, Programs
from qpipe.worker.backends.ethos_u import edges
from qpipe.worker.backends.ethos_u.vela import checked, encoder
from qpipe.worker.backends.ethos_u.vela.comparison import Expectation
from qpipe.worker.backends.ethos_u.vela.compilation import Compilation
from qpipe.worker.backends.ethos_u.vela.compiler import CONFIG, Vela
from qpipe.worker.backends.ethos_u.vela.trials import VelaTrials
from qpipe.worker.backends.tosa.graph import Graph
from qpipe.worker.backends.tosa.lowering import Tosa
from qpipe.worker.backends.tosa.rewriting import TosaModule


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

    def weight_bytes(self, codes: Tensor, bits: int, *, is_depthwise: bool) -> int:
        return encoder.encoded_bytes(codes.numpy(), is_depthwise=is_depthwise)

    def lower(self, program: Programs, hooks: Hooks) -> EdgeProgramManager:
        return super().lower(program, hooks).transform([ReplaceQuantNodesPass()])

    def compile_options(self, settings: CompilerSettings | None, folder: Path) -> dict[str, str]:
        assert settings
        if settings.config:
            (folder / CONFIG).write_text(decode(settings.config.read_bytes(), settings.config.name))
        target, system, mode = (settings.options[key] for key in ("target", "system_config", "memory_mode"))
        spec = EthosUCompileSpec(target, system, mode, settings.flags, CONFIG if settings.config else None)
        return {"compile_flags": " ".join(spec.compiler_flags), "target": target}

    @staticmethod
    def compile(graph: bytes, options: dict[str, str], folder: Path) -> Compiled:
        stream = Vela.of(options, folder).compile(graph)
        return Compiled(stream.blob, stream.estimate)

    def compile_partition(self, partition: Partition) -> Compiled:
        vela, passes = Vela.of(partition.options, partition.folder), partition.passes
        passes.run("compiled", module := TosaModule(partition.graph, partition.origins))
        graph = module.serialized()
        if not partition.expected:
            stream = vela.estimate(graph)
            return Compiled(stream.blob, stream.estimate, graph)
        with vela.compiling(graph) as compiled, edges.weighing(vela, partition.graph, passes) as transposes_of:
            trials = VelaTrials(vela, Expectation.load(Graph.read(graph), partition.expected))
            passes.run("vela", compilation := Compilation(trials, graph, compiled))
            check, stream = checked.check(compilation, partition.origins), compilation.stream
            return Compiled(stream.blob, stream.estimate, compilation.graph, check, transposes_of(stream))
