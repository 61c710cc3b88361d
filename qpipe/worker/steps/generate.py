"""Compiles the lowered program to C, links that for the core, and measures it."""

from pathlib import Path

from qpipe.facts.program import ProgramFacts
from qpipe.jobs import Generate
from qpipe.worker import backends
from qpipe.worker.backends.base import SourceBackend


def run(job: Generate, out: Path) -> ProgramFacts:
    backend = backends.for_profile(job.profile)
    assert isinstance(backend, SourceBackend)
    return backend.generate(job, out)
