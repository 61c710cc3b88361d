"""Runs the float model to see whether it works at all, and keeps its outputs as the reference for later steps."""

import math
from pathlib import Path

import torch
from torch.fx import GraphModule

from qpipe.facts.model import ExportFacts
from qpipe.facts.numerics import BaselineFacts, NotFinite
from qpipe.facts.operators import MATRIX_PRODUCTS
from qpipe.jobs import IMPORTED, Baseline
from qpipe.worker.analysis import accuracy, choices, finiteness, overruns
from qpipe.worker.frontend import files
from qpipe.worker.frontend.data import labels
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.ir import eager, graphs, patterns

OUTPUTS, SCORES = "outputs", "scores"


def run(job: Baseline, out: Path) -> BaselineFacts:
    module, model = graphs.unlift(graphs.load(job.export)), job.export.facts(ExportFacts)
    ports = model.outputs
    calibration = Series(job.calibration.folder / "inputs")
    samples = Series((folder := (job.evaluation or job.calibration).folder) / "inputs")
    if model.runtime and model.follows_runtime:
        data = (job.export.folder / IMPORTED).read_bytes()
        outputs = files.on_the_runtime(model.runtime, data, samples, model.feeds.items())
    else:
        outputs = eager.run(module, samples)
    real = results = Series.write(out / OUTPUTS, outputs)
    if (scoring_module := choices.with_scores(module)) is not module:
        real = Series.write(out / SCORES, eager.run(scoring_module, samples))

    def not_finite() -> NotFinite | None:
        role = "evaluation" if job.evaluation else "calibration"
        found = finiteness.first(module, samples, results, role)
        if not found and real is not results:
            found = finiteness.first(scoring_module, samples, real, role)
        if not found and job.evaluation:
            found = finiteness.first(module, calibration, eager.run(module, calibration), "calibration")
        return found

    if found := not_finite():
        return BaselineFacts(samples=len(samples), not_finite=found)
    return BaselineFacts(
        samples=len(samples),
        constant=[port.label for at, port in enumerate(ports) if _is_constant(real, at)],
        score=accuracy.against_chance(*labels.scored(folder, results, ports), job.metric),
        further_chances=accuracy.further_chances(folder, results, ports),
        overruns=overruns.find(module, model, calibration) if model.has_state else [],
        runtime_steps=model.runtime.ports.steps if model.runtime and model.follows_runtime else [],
        first_layer_size=_first_layer_size(module, calibration),
    )


def _is_constant(results: Series, output: int) -> bool:
    """Tells whether an output changes by no more than float32's rounding error."""
    first = results[0][output].double()
    each = (x.double() for (x,) in results.select(places=[output]))
    return all(x.shape == first.shape and torch.allclose(first, x, rtol=1e-6, atol=0) for x in each)


def _first_layer_size(module: GraphModule, samples: Series) -> float | None:
    fixed = graphs.constants(module)
    if not (layer := next((x for x in graphs.calls(module, *MATRIX_PRODUCTS) if x not in fixed), None)):
        return None
    front = eager.revealing(module, [next(filter(patterns.is_norm, layer.users), layer)])
    front.graph.eliminate_dead_code()
    front.recompile()
    squares = (float(result.double().square().mean()) for result, *_ in eager.run(front, samples))
    return math.sqrt(sum(squares) / len(samples))
