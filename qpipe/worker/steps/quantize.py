"""Convert the repaired float graph to Q and DQ, with the ranges that calibration found."""

import itertools
import shutil
from pathlib import Path

from torch.fx import GraphModule, Node

from qpipe.facts.model import Drift, Island, QuantizeFacts, Unfused
from qpipe.facts.precision import RecoveryFacts
from qpipe.jobs import Quantize
from qpipe.worker.analysis import choices, scoring
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.ir import eager, floats, graphs, origins, patterns, qdq, rewrite
from qpipe.worker.passes import already_quantized
from qpipe.worker.quantize import adapter, observers, ports
from qpipe.worker.quantize.recovery import stored
from qpipe.worker.quantize.simulation import Samples
from qpipe.worker.steps.preparation import Preparation


def run(job: Quantize, out: Path) -> QuantizeFacts:
    work = Preparation(job, out, job.ranges)
    module, passes, context = work.module, work.passes, work.passes.context
    drifts, prepared_db = list[Drift](), None
    if work.model.quantized:
        module = already_quantized.lowered(module, passes)
    else:
        function = _Function(module, work.samples, out / "results")
        drifts = [
            Drift(fix=x.name, exact=x.fix.exact, sqnr_db=function.db(module)) for x in passes.each("float", module)
        ]
        if job.ranges:
            module = work.with_observers()
            if all(step.fix.exact for step in list(passes.each("prepared", module))):
                prepared_db = function.db(module)
            work.restore(module, job.ranges)
            learned = work.learned_weights(module)
            if job.recovery and job.recovery.facts(RecoveryFacts).layers:
                stored.restore(learned, job.recovery.folder)
            module = adapter.converted(module)
        shutil.rmtree(function.folder)
    if job.quantizer:
        rewrite.fill_values(module)
        passes.run("converted", module)
    if job.quantizer and work.has_own_types:
        ports.convert(module, work.ports)
    passes.run("final", module)
    graphs.save(program := graphs.export(module), out)

    module = graphs.unlift(program)
    islands = () if context.target.takes_float else patterns.float_islands(module, context.stays_float)
    kept = (node for node in module.graph.nodes if context.stays_float(node) and not floats.is_kept(node))
    return QuantizeFacts(
        quantized=bool(job.quantizer),
        repairs=passes.repairs,
        declines=passes.declines,
        drifts=drifts,
        prepared_db=prepared_db,
        unfused=[_unfused(*pair) for pair in patterns.unfused_activations(module)],
        islands=[Island(origin=origins.of(node), op=origins.op_name(node)) for node in islands],
        kept_float=[origin.node for origin in origins.distinct(kept)],
        pixels=work.pixels,
        live_buffers=len(graphs.live_state(module)),
    )


class _Function:
    """What the float graph computes on all samples, as it goes from one rewrite to the next."""

    def __init__(self, module: GraphModule, samples: Samples, folder: Path) -> None:
        folder.mkdir()
        self.folder, self._samples, self._runs = folder, samples, itertools.count()
        self._results = self._run(module)

    def db(self, module: GraphModule) -> float:
        """The SQNR of the worst output, against the last graph."""
        before, self._results = self._results, self._run(module)
        sqnr = min(scoring.rewrite_sqnr(before, self._results))
        shutil.rmtree(before.folder)
        return sqnr

    def _run(self, module: GraphModule) -> Series:
        results = eager.run(choices.with_scores(observers.bypassed(eager.fork(module))), self._samples())
        return Series.write(self.folder / str(next(self._runs)), results)


def _unfused(activation: Node, quantize: Node) -> Unfused:
    return Unfused(
        origin=origins.of(activation),
        op=origins.op_name(activation),
        producer=origins.of(graphs.source(activation)),
        clamp=graphs.clamp_bounds(activation),
        output_range=qdq.encoding(quantize).range,
    )
