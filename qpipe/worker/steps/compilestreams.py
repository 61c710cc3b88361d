"""Compiles the NPU's partitions of a standalone program, as for a .pte."""

from pathlib import Path

from qpipe.facts.program import CompiledStreams
from qpipe.jobs import CompileStreams
from qpipe.worker.steps import serialize


def run(job: CompileStreams, out: Path) -> CompiledStreams:
    return CompiledStreams(program=serialize.run(job, out))
