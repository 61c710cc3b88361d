"""Rounds the weights of the graph that calibration saved. A float or a quantized model only passes through."""

from pathlib import Path

from torch.fx import Node

from qpipe.facts.model import CalibrationFacts, Island, PassFacts, QuantizeFacts, RangeFacts, Unfused
from qpipe.facts.precision import RecoveryFacts
from qpipe.jobs import DUMPS, Quantize
from qpipe.worker.ir import floats, graphs, origins, patterns, qdq, rewrite
from qpipe.worker.passes import already_quantized
from qpipe.worker.quantize import ports, unfolded
from qpipe.worker.quantize.recovery import stored
from qpipe.worker.steps.drift import DriftMeter
from qpipe.worker.steps.preparation import Preparation


def run(job: Quantize, out: Path) -> QuantizeFacts:
    work, earlier = Preparation(job), PassFacts()
    passes = work.passes(job.fixes, out / DUMPS if job.dump else None)
    if work.model.quantized:
        module = already_quantized.lowered(work.float_graph(), passes)
    elif job.ranges:
        (module, learned), earlier = work.unfolded_graph(job.ranges), job.ranges.facts(RangeFacts).rewrites
        if job.recovery and job.recovery.facts(RecoveryFacts).layers:
            stored.restore(learned, job.recovery.folder)
        unfolded.fold(module)
    else:
        module = work.float_graph()
        earlier = PassFacts(drifts=DriftMeter(module, work.samples).run_float_passes(passes, module))
    if job.quantizer:
        rewrite.fill_values(module)
        passes.run("converted", module)
    if job.quantizer and work.has_own_types:
        spreads = {x.name: max(-x.low, x.high) for x in job.calibration.facts(CalibrationFacts).inputs}
        ports.convert(module, work.ports, [spreads.get(port.label, 0) for port in work.ports.inputs])
    passes.run("final", module)
    graphs.save(program := graphs.export(module), out)

    module = graphs.unlift(program)
    islands = () if job.profile.capabilities.takes_float else patterns.float_islands(module, work.stays_float)
    kept = (node for node in module.graph.nodes if work.stays_float(node) and not floats.is_kept(node))
    return QuantizeFacts(
        quantized=bool(job.quantizer),
        repairs=earlier.repairs + passes.repairs,
        declines=earlier.declines + passes.declines,
        drifts=earlier.drifts,
        prepared_db=earlier.prepared_db,
        unfused=[_unfused(*pair) for pair in patterns.unfused_activations(module)],
        islands=[Island(origin=origins.of(node), op=origins.op_name(node)) for node in islands],
        kept_float=[origin.node for origin in origins.distinct(kept)],
        pixels=work.pixels,
        live_buffers=len(graphs.live_state(module)),
    )


def _unfused(activation: Node, quantize: Node) -> Unfused:
    return Unfused(
        origin=origins.of(activation),
        op=origins.op_name(activation),
        producer=origins.of(graphs.source(activation)),
        clamp=graphs.clamp_bounds(activation),
        output_range=qdq.encoding(quantize).range,
    )
