"""Rewrites the float graph, runs the samples past its observers, and saves it with Q and DQ in their places."""

from pathlib import Path

from qpipe.facts.model import CalibrationFacts, ExportFacts, PassFacts, RangeFacts
from qpipe.jobs import DUMPS, Calibrate
from qpipe.worker.ir import graphs, state
from qpipe.worker.quantize import observers, pixels, sharing, tails, unfolded
from qpipe.worker.steps.drift import DriftMeter
from qpipe.worker.steps.preparation import Preparation


def run(job: Calibrate, out: Path) -> RangeFacts:
    if job.export.facts(ExportFacts).quantized:
        return RangeFacts()
    work = Preparation(job)
    passes, module = work.passes(job.fixes, out / DUMPS if job.dump else None), work.float_graph()
    meter = DriftMeter(module, work.samples)
    drifts = meter.run_float_passes(passes, module)
    module = work.with_observers(module)
    is_exact = all(x.fix.exact for x in list(passes.each("prepared", module)))
    prepared_db = meter.db(module) if is_exact else None
    tails.watch(module)
    observers.calibrate(module, work.samples())
    earlier = len(passes.repairs)
    passes.run("calibrated", module)
    pixels.keep_whole(module, {*work.pixels, *_given_as_pixels(job)})
    sharing.share_ranges(module, state.feeds(module))
    graphs.save(graphs.export(unfolded.convert(module)), out)
    rewrites = PassFacts(
        repairs=passes.repairs[:earlier], declines=passes.declines, drifts=drifts, prepared_db=prepared_db
    )
    return RangeFacts(rewrites=rewrites, repairs=passes.repairs[earlier:])


def _given_as_pixels(job: Calibrate) -> list[int]:
    """Lists the inputs that are to be uint8, and whose samples are bytes that use most of that range."""
    dtypes = job.interface.dtypes()
    return [
        index
        for index, spread in enumerate(job.calibration.facts(CalibrationFacts).inputs)
        if dtypes.get(("inputs", spread.name)) == "uint8" and spread.whole_numbers and spread.high >= 128
    ]
