"""Partition, select kernels and plan memory. Arm delegates hold their TOSA graphs until the serialize stage."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from executorch.exir import ExecutorchBackendConfig
from executorch.exir.delegate import executorch_call_delegate
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from qpipe.facts.model import ExportFacts, LowerFacts, Placement, QuantizeFacts
from qpipe.fixes import Context
from qpipe.jobs import ETRECORD, PROGRAM, Lower
from qpipe.worker import backends, graphs, integer_io, origins
from qpipe.worker.backends.base import Hooks
from qpipe.worker.fixing import Fixes
from qpipe.worker.rules import Rules


def run(job: Lower, out: Path) -> LowerFacts:
    model, backend = job.export.facts(ExportFacts), backends.for_profile(job.profile)
    program = graphs.load(job.quantize)
    kept = Rules(job.keep_on_cpu, model.modules, ("partitioner", "keep_on_cpu"))
    floats = set(job.quantize.facts(QuantizeFacts).kept_float)

    def requested(node: Node) -> bool:
        origin = origins.of(node)
        return bool(kept.last_match(node) or (origin and origin.node in floats))

    kept.see(program.graph.nodes)
    fixes = Fixes(job.fixes, Context(job.profile.family, backend.annotated(), lambda: iter(()), requested), job.profile.traits)

    def edge(module: GraphModule) -> PassResult:
        kept.see(module.graph.nodes)
        kept.require_matches()
        return PassResult(module, fixes.apply("edge", module))

    inputs, outputs = integer_io.apply(program, model.inputs, model.outputs) if job.io != "float" else (model.inputs, model.outputs)
    hooks = Hooks(
        edge=edge,
        partitioned=lambda module: fixes.apply("partitioned", module),
        keeps_on_cpu=lambda node: bool(kept.last_match(node)),
        options={"constant_methods": integer_io.constant_methods(inputs, outputs), "generate_etrecord": job.etrecord},
    )
    lowered = backend.lower(program, hooks).to_executorch(ExecutorchBackendConfig(extract_delegate_segments=backend.segments))
    (out / PROGRAM).write_bytes(lowered.buffer)
    if job.etrecord:
        lowered.get_etrecord().save(str(out / ETRECORD))

    refusals = {(origins.of(node), origins.op_name(node)): why for node, why in reversed(hooks.refusals.items())}
    placements = {
        node.meta["debug_handle"]: Placement(
            origins=origins.distinct(covered) or list(filter(None, [origins.nearest(node)])),
            requested=requested(node),
            refusal=refusals.get((origins.of(node), origins.op_name(node))),
        )
        for node, covered in _instructions(lowered.exported_program().graph_module)
    }
    return LowerFacts(inputs=inputs, outputs=outputs, repairs=fixes.repairs, placements=placements)


def _instructions(module: GraphModule) -> Iterator[tuple[Node, list[Node]]]:
    """Each node that became an instruction, whose index the emitter left as its debug handle, and what it computes."""
    for node in graphs.calls(module):
        if node.target is executorch_call_delegate:
            delegate: Any = graphs.attribute(module, graphs.source(node))
            inside = graphs.calls(delegate.original_module.graph_module)
            yield node, [part for part in inside if not (graphs.is_quantize(part) or graphs.is_dequantize(part))]
        elif graphs.schema(node) and node.meta.get("debug_handle") is not None:
            yield node, [node]
