"""Run the samples past the observers, and keep the ranges that they choose."""

import shutil
from pathlib import Path

from qpipe.facts.model import ExportFacts, RangeFacts
from qpipe.jobs import DUMPS, Calibrate
from qpipe.worker.ir import eager
from qpipe.worker.quantize import observers, ranges, tails
from qpipe.worker.steps.preparation import Preparation


def run(job: Calibrate, out: Path) -> RangeFacts:
    if job.export.facts(ExportFacts).quantized:
        return RangeFacts(graph=None)
    work = Preparation(job, out)
    work.passes.run("float", work.module)
    work.passes.run("prepared", module := work.with_observers())
    digest = ranges.digest(module)
    tails.watch(module)
    for _ in eager.run(module, work.samples):
        pass
    if work.settings.io != "float":
        observers.mark_coded_ports(module)
    earlier = len(work.passes.repairs)  # conversion makes those again, and reports them
    work.passes.run("calibrated", module)
    ranges.save(module, out)
    shutil.rmtree(out / DUMPS, ignore_errors=True)  # they serve only if this fails, since conversion writes them too
    return RangeFacts(graph=digest, repairs=work.passes.repairs[earlier:])
