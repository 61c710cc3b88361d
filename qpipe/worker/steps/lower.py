"""Partitions, selects kernels and plans memory. Arm delegates hold their TOSA graphs until the serialize stage."""

import dataclasses
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.delegate import executorch_call_delegate
from executorch.exir.passes import MemoryPlanningPass
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from qpipe.facts import FORWARD
from qpipe.facts.interface import Ports, wanted
from qpipe.facts.model import ExportFacts, LowerFacts, Placement, QuantizeFacts
from qpipe.facts.signature import ProgramSignature
from qpipe.fixes import Context
from qpipe.jobs import DUMPS, ETRECORD, PROGRAM, Lower
from qpipe.worker import backends
from qpipe.worker.analysis import unquantized
from qpipe.worker.backends.base import Hooks, Programs
from qpipe.worker.ir import detection, floats, graphs, iterations, origins, qdq
from qpipe.worker.passes import loading
from qpipe.worker.passes.manager import PassManager
from qpipe.worker.pte import persistent
from qpipe.worker.pte.file import Pte
from qpipe.worker.quantize import layouts, ports
from qpipe.worker.quantize.rules import Rules
from qpipe.worker.toolchain.refusals import noted_in


def run(job: Lower, out: Path) -> LowerFacts:
    model, backend = job.export.facts(ExportFacts), backends.for_profile(job.profile)
    program = graphs.load(job.quantize)
    if job.etrecord:
        origins.locate(program.graph_module, json.loads(job.etrecord.read_bytes()))
    kept = Rules(job.keep_on_cpu, model.modules, ("partitioner", "keep_on_cpu"))
    kept_float = set((quantized := job.quantize.facts(QuantizeFacts)).kept_float)

    def requested(node: Node) -> bool:
        origin = origins.of(node)
        is_marked = any(map(floats.is_kept, [node] if origin else [node, *node.all_input_nodes]))
        return bool(kept.last_match(node) or is_marked or (origin and origin.node in kept_float))

    def serves_floats(node: Node) -> bool:
        """Tells whether it prepares integers, such as PCM or indices, for float layers that no delegate will take."""
        own = job.profile.capabilities
        return floats.is_kept(node) and not (graphs.is_float(node) or own.takes_float or own.decomposes_floats)

    def reads_wide_state(node: Node) -> bool:
        """Arm's partitioner takes any int64 buffer for a constant, which it could narrow."""
        return any(x.name in state and graphs.value(x).dtype == torch.int64 for x in node.all_input_nodes)

    def keeps_on_cpu(node: Node) -> bool:
        return bool(kept.last_match(node)) or _only_copies(node) or serves_floats(node) or reads_wide_state(node)

    kept.see(program.graph.nodes)
    fixed = graphs.constants(program.graph_module, lifted(program)["weights"])
    in_float = unquantized.reasons(program.graph_module, fixed, backend.annotated()) if quantized.quantized else {}
    context = Context(job.profile.traits, backend.annotated(), stays_float=requested, target=job.profile.capabilities)
    fixes = PassManager(loading.load(job.fixes), context, out / DUMPS if job.dump else None)

    def edge(current: ExportedProgram) -> bool:
        kept.see(current.graph.nodes)
        if next(reached) == len(model.methods):
            kept.require_matches()
        fixes.context = dataclasses.replace(fixes.context, **lifted(current))
        state.update(fixes.context.state)
        return fixes.run("edge", current.graph_module)

    reached, state = itertools.count(1), set[str]()
    lowering = _as_methods if iterations.is_needed(model) else _as_it_is
    programs, (inputs, outputs) = lowering(program, model, wanted(model, job.interface, job.io), fixes)
    signature = ProgramSignature(methods=model.methods, inputs=inputs, outputs=outputs)
    methods = ports.constant_methods(signature) if job.constant_methods else None
    hooks = Hooks(
        edge=edge,
        partitioned=lambda module: fixes.run("partitioned", module),
        tosa=lambda module: fixes.run("tosa", module),
        keeps_on_cpu=keeps_on_cpu,
        only_copies=_only_copies,
        options={"constant_methods": methods, "generate_etrecord": bool(job.etrecord)},
        rounds_twice=model.rounds_twice,
    )
    planner = MemoryPlanningPass(share_mutable_buffers=iterations.is_needed(model) and bool(model.state))
    with noted_in(hooks.refusals):
        partitioned = backend.lower(programs, hooks)
    lowered = partitioned.to_executorch(
        ExecutorchBackendConfig(extract_delegate_segments=backend.segments, memory_planning_pass=planner)
    )
    data = lowered.buffer
    if iterations.is_needed(model):
        data = persistent.arranged(Pte(data), signature).serialized(segments=backend.segments)
    (out / PROGRAM).write_bytes(data)
    if job.etrecord:
        lowered.get_etrecord().save(str(out / ETRECORD))

    refusals = {(origins.of(node), origins.op_name(node)): why for node, why in reversed(hooks.refusals.items())}
    placements = {
        method: {
            node.meta["debug_handle"]: Placement(
                origins=origins.distinct(covered) or list(filter(None, [origins.nearest(node)])),
                requested=requested(node),
                kept=[x.node for x in origins.distinct(filter(requested, covered))],
                refusal=refusals.get((origins.of(node), origins.op_name(node))),
                tensors=_names_within(covered, hooks) if node.target is executorch_call_delegate else {},
            )
            for node, covered in _instructions(lowered.exported_program(method).graph_module)
        }
        for method in model.methods
    }
    return LowerFacts(
        **dict(signature),
        repairs=fixes.repairs,
        declines=fixes.declines,
        in_float=in_float,
        refusals={origin.node: why for node, why in reversed(hooks.refusals.items()) if (origin := origins.of(node))},
        placements=placements.pop(FORWARD),
        further_placements=placements,
    )


def _as_it_is(program: ExportedProgram, model: ExportFacts, asked: Ports, fixes: PassManager) -> tuple[Programs, Ports]:
    """Gives the program its ports, and exports it again only if a layout or a pass has changed it."""
    given = Ports(model.inputs, model.outputs)
    exposed = given if asked == given else ports.expose_codes(program, asked, given)
    module = graphs.unlift(program)
    has_changed = detection.unmark(module) | layouts.apply(module, asked)
    if fixes.run("coded", module) or has_changed:
        program = graphs.export(GraphModule(module, module.graph))  # without the weights that passes have replaced
    return program, exposed


def _as_methods(
    program: ExportedProgram, model: ExportFacts, asked: Ports, fixes: PassManager
) -> tuple[Programs, Ports]:
    writes = iterations.unhook(module := graphs.unlift(program))
    exposed = ports.expose_codes_of(module, asked, Ports(model.inputs, model.outputs))
    detection.unmark(module)
    layouts.apply(module, asked)
    fixes.run("coded", module)
    programs = {name: graphs.export(method) for name, method in iterations.cut(module, model, writes).items()}
    return programs if len(programs) > 1 else programs[FORWARD], exposed


def _only_copies(node: Node) -> bool:
    """Tells whether it copies one buffer to another. A delegate would get an output that nothing in it writes."""
    return graphs.is_call(node, "copy") and all(x.op == "placeholder" for x in node.all_input_nodes)


def _names_within(partition: list[Node], hooks: Hooks) -> dict[str, str]:
    calls = {origin.node for origin in origins.distinct(partition)}
    return max(hooks.tensor_names, key=lambda names: len(calls.intersection(names.values())), default={})


def lifted(program: ExportedProgram) -> dict[str, Any]:
    """Gives the fields of a fix's context that say what the placeholders are."""
    signature, tensors = program.graph_signature, {**program.state_dict, **program.constants}
    targets = {spec.arg.name: spec.target for spec in signature.input_specs if spec.target in tensors}
    state = frozenset(name for name, target in targets.items() if target in signature.buffers_to_mutate.values())
    return {"state": state, "weights": {name: tensors[target] for name, target in targets.items() if name not in state}}


def _instructions(module: GraphModule) -> Iterator[tuple[Node, list[Node]]]:
    """Yields each node that became an instruction, with what it computes. Its debug handle is its index."""
    for node in graphs.calls(module):
        if node.target is executorch_call_delegate:
            delegate: Any = graphs.attribute(module, graphs.source(node))
            inside = graphs.calls(delegate.original_module.graph_module)
            yield node, [part for part in inside if not qdq.is_conversion(part)]
        elif graphs.schema(node) and node.meta.get("debug_handle") is not None:
            yield node, [node]
