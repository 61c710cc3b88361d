"""Fits the weights to the calibration samples as they are rounded, and keeps them if that helps."""

from pathlib import Path

import torch

from qpipe.facts.model import ExportFacts
from qpipe.facts.precision import RecoveryFacts
from qpipe.jobs import Recover
from qpipe.worker.analysis.fidelity import Judge
from qpipe.worker.analysis.output_sources import Sources
from qpipe.worker.process import share
from qpipe.worker.quantize.recovery import lockstep, stored
from qpipe.worker.quantize.recovery.rounding import Rounded
from qpipe.worker.quantize.simulation import Simulation
from qpipe.worker.steps.preparation import Preparation

_WORTHWHILE_DB = 0.25
_NEGLIGIBLE_DB = 9
"""Weights whose error lies so far under the whole model's make an eighth of it, which leaves too little to gain."""
_FEWEST_TO_JUDGE = 4


@torch.no_grad()
def run(job: Recover, out: Path) -> RecoveryFacts:
    if job.export.facts(ExportFacts).quantized:
        return RecoveryFacts()
    work = Preparation(job)
    sources = Sources.of_outputs(work.float_graph())
    module, weights, split = work.simulated_graph(job.ranges)
    exact, rounded = (Simulation(module, weights=rounds, activations=rounds) for rounds in (False, True))
    if job.mode == "off" or not weights:
        return RecoveryFacts(nearest=Judge(exact, work.samples, split, sources).of(rounded))
    is_demanded = job.mode == "on" or work.settings.is_per_tensor or any(weight.bits < 8 for weight in weights)

    def fit() -> dict[int, Rounded]:
        fitted = lockstep.recover(weights, exact, rounded, work.samples, split.fitting)
        return {weights.index(weight): result for weight, result in fitted}

    with share.aside(fit) as fitted:
        judge = Judge(exact, work.samples, split, sources)
        nearest = judge.of(rounded)
        if not is_demanded:
            of_weights = judge.of(Simulation(module, weights=True, activations=False))
            if nearest.samples < _FEWEST_TO_JUDGE or of_weights.sqnr_db > nearest.sqnr_db + _NEGLIGIBLE_DB:
                return RecoveryFacts(nearest=nearest)
        results = {weights[index]: result for index, result in fitted().items()}
    for weight, result in results.items():
        lockstep.adopt(weight, result, exact, rounded)
    recovered = judge.of(rounded)
    if not is_demanded and recovered.sqnr_db < nearest.sqnr_db + _WORTHWHILE_DB:
        return RecoveryFacts(nearest=nearest, recovered=recovered)
    stored.save(weights, results, out)
    return RecoveryFacts(layers=len(results), nearest=nearest, recovered=recovered)
