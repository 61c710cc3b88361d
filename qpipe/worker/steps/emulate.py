"""Runs the firmware's machine code on an emulator, and compares each call with its graph."""

from pathlib import Path

from qpipe.facts.firmware import EmulationFacts
from qpipe.jobs import Emulate
from qpipe.worker import backends
from qpipe.worker.backends.base import SourceBackend


def run(job: Emulate, out: Path) -> EmulationFacts:
    backend = backends.for_profile(job.profile)
    assert isinstance(backend, SourceBackend)
    return backend.emulate(job)
