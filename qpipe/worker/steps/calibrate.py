"""Run the samples past the observers, and keep the ranges that they choose."""

import shutil
from pathlib import Path

from qpipe.facts.model import CalibrationFacts, ExportFacts, RangeFacts
from qpipe.jobs import DUMPS, Calibrate
from qpipe.worker.ir import state
from qpipe.worker.quantize import observers, pixels, ranges, sharing, tails
from qpipe.worker.steps.preparation import Preparation


def run(job: Calibrate, out: Path) -> RangeFacts:
    if job.export.facts(ExportFacts).quantized:
        return RangeFacts(graph=None)
    work = Preparation(job, out)
    digest = ranges.digest(module := work.prepared())
    tails.watch(module)
    observers.calibrate(module, work.samples())
    earlier = len(work.passes.repairs)  # conversion makes those again, and reports them
    work.passes.run("calibrated", module)
    pixels.keep_whole(module, {*work.pixels, *_given_as_pixels(job)})
    sharing.share_ranges(module, state.feeds(module))
    ranges.save(module, out)
    shutil.rmtree(out / DUMPS, ignore_errors=True)  # they serve only if this fails, since conversion writes them too
    return RangeFacts(graph=digest, repairs=work.passes.repairs[earlier:])


def _given_as_pixels(job: Calibrate) -> list[int]:
    """The inputs that are to be uint8, and whose samples are bytes that use most of that range."""
    dtypes = job.interface.dtypes()
    return [
        index
        for index, spread in enumerate(job.calibration.facts(CalibrationFacts).inputs)
        if dtypes.get(("inputs", spread.name)) == "uint8" and spread.whole_numbers and spread.high >= 128
    ]
