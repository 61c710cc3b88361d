"""Runs linked firmware on real and on extreme inputs, and compares it with its graph. The host's build of it too."""

import itertools

from qpipe import targets
from qpipe.facts.firmware import EmulationFacts
from qpipe.facts.model import LowerFacts
from qpipe.facts.program import ProgramFacts
from qpipe.jobs import HOST_LIBRARY, PROGRAM, Emulate
from qpipe.worker.analysis.representatives import representatives
from qpipe.worker.backends.standalone import comparison, generating
from qpipe.worker.backends.standalone.comparison import Case, Comparison
from qpipe.worker.backends.standalone.device import cpus, measuring
from qpipe.worker.backends.standalone.device.linking import Image
from qpipe.worker.backends.tosa.graph import Graph
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.pte import support
from qpipe.worker.pte.file import Pte
from qpipe.worker.runtime import harness
from qpipe.worker.runtime.c_program import CInterface, signature_of
from qpipe.worker.runtime.machine import Host

_FEWEST, _MOST = 1, 8
_INSTRUCTIONS = 40_000_000
"""The emulator gets as many real samples, and as many extreme inputs, as each take so many instructions."""


def emulate(job: Emulate) -> EmulationFacts:
    facts, lowered, folder = job.program.facts(ProgramFacts), job.lower.facts(LowerFacts), job.program.folder
    assert facts.firmware
    work = sum(x.cost.instructions for x in facts.methods if x.cost) + sum(x.macs for x in facts.estimates)
    count = min(max(_INSTRUCTIONS // work, _FEWEST), _MOST)
    samples = representatives(Series(job.samples.folder / "inputs"), count)
    cases = [Case(*pair) for sample in samples for pair in generating.encoded(sample, lowered).items()]
    for method, real in zip(facts.methods, list(cases), strict=False):
        cases += itertools.islice(comparison.extremes(real, method.inputs), max(count, 2))
    blocks = {
        x.name: Graph.read(generating.graph_file(folder, at).read_bytes()).main for at, x in enumerate(facts.methods)
    }
    payloads = Pte((folder / PROGRAM).read_bytes()).payloads() if facts.delegates else []
    runners = [support.for_delegate(x.id).runner(x) for x in payloads if targets.delegate_kind(x.id).has_streams]
    compared, names = Comparison(facts, blocks, runners), (facts.firmware.symbol, signature_of(facts))
    image = Image.read((folder / generating.ELF).read_bytes())
    with measuring.emulator_for(image, cpus.CPUS[facts.firmware.cpu], facts) as emulator:
        found = compared.on(CInterface(emulator, *names), cases)
    (host := Host(folder / HOST_LIBRARY)).attach(harness.driver_for(x.backend for x in facts.delegates))
    return found if found.fault else compared.on(CInterface(host, *names), cases)
