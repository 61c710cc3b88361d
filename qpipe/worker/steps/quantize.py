"""Convert the repaired float graph to Q and DQ, with the ranges that calibration found."""

from collections.abc import Iterator
from pathlib import Path

from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

from qpipe.errors import StageError
from qpipe.facts.model import Drift, Island, QuantizeFacts, RangeFacts, Unfused
from qpipe.jobs import Artifact, Quantize
from qpipe.worker.analysis import scoring
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.ir import eager, graphs, origins, patterns, qdq, rewrite
from qpipe.worker.passes.manager import PassManager
from qpipe.worker.quantize import ranges
from qpipe.worker.steps.preparation import Preparation

_DRIFT_SAMPLES = 4


def run(job: Quantize, out: Path) -> QuantizeFacts:
    work = Preparation(job, out)
    module, passes, context = work.module, work.passes, work.passes.context
    drifts = [] if work.model.quantized else list(_fix_float_graph(module, passes, work.samples))
    if job.ranges and not work.model.quantized:
        module = _converted(work.with_observers(), job.ranges, work.samples)
    if job.quantizer:
        rewrite.fill_values(module)
        passes.run("converted", module)
    passes.run("final", module)
    graphs.save(program := graphs.export(module), out)

    module = graphs.unlift(program)
    islands = () if context.target.takes_float else patterns.float_islands(module, context.stays_float)
    return QuantizeFacts(
        quantized=bool(job.quantizer),
        repairs=passes.repairs,
        declines=passes.declines,
        drifts=drifts,
        unfused=[_unfused(*pair) for pair in patterns.unfused_activations(module)],
        islands=[Island(origin=origins.of(node), op=origins.op_name(node)) for node in islands],
        kept_float=[origin.node for origin in origins.distinct(filter(context.stays_float, module.graph.nodes))],
        live_buffers=len(graphs.live_state(module)),
    )


def _converted(prepared: GraphModule, calibrated: Artifact, samples: Series) -> GraphModule:
    if ranges.digest(prepared) != calibrated.facts(RangeFacts).graph:
        hint = "a fix of your own has to do the same on every run; seed whatever it draws"
        raise StageError("the graph is not the one that was calibrated", hint=hint, key=("fixes", "enable"))
    ranges.restore(prepared, calibrated.folder, samples[0])
    converted: GraphModule = convert_pt2e(prepared)
    return converted


def _fix_float_graph(module: GraphModule, passes: PassManager, samples: Series) -> Iterator[Drift]:
    def results() -> list[eager.Sample]:
        return list(eager.run(module, samples.first(_DRIFT_SAMPLES)))

    before = results()
    for step in passes.each("float", module):
        yield Drift(
            fix=step.name, exact=step.fix.exact, sqnr_db=min(scoring.sqnr_per_output(before, after := results()))
        )
        before = after


def _unfused(activation: Node, quantize: Node) -> Unfused:
    return Unfused(
        origin=origins.of(activation),
        op=origins.op_name(activation),
        producer=origins.of(graphs.source(activation)),
        clamp=graphs.clamp_bounds(activation),
        output_range=qdq.encoding(quantize).range,
    )
