"""Repair the float graph, calibrate it, and convert it to Q and DQ."""

from collections.abc import Iterator
from pathlib import Path

from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from qpipe.errors import UsageError
from qpipe.facts.model import Drift, ExportFacts, Island, QuantizeFacts, Unfused
from qpipe.fixes import Context
from qpipe.jobs import DUMPS, Quantize
from qpipe.spec.sections import Override, QuantizerSpec, Rule
from qpipe.worker import backends
from qpipe.worker.analysis import scoring
from qpipe.worker.backends.base import Backend, Choice, Plan
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.ir import eager, graphs, origins, patterns, qdq, rewrite
from qpipe.worker.passes import loading
from qpipe.worker.passes.manager import PassManager
from qpipe.worker.quantize.adapter import Adapted
from qpipe.worker.quantize.rules import Rules

_DRIFT_SAMPLES = 4


def run(job: Quantize, out: Path) -> QuantizeFacts:
    model, backend = job.export.facts(ExportFacts), backends.for_profile(job.profile)
    module, samples = graphs.unlift(graphs.load(job.export)), Series(job.calibration.folder / "inputs")
    settings = job.quantizer or QuantizerSpec()
    if model.quantized and (not job.quantizer or settings.model_fields_set - {"io", "scheme"}):
        hint = "for such a model, `quantizer:` takes only io, and scheme to say what it was quantized with"
        raise UsageError("the model is quantized already", hint=hint, key=("quantizer",))
    overrides = Rules(settings.overrides, model.modules, ("quantizer", "overrides"))
    kept = Rules(job.keep_on_cpu, model.modules, ("partitioner", "keep_on_cpu"))
    plan = _plan(settings, overrides, kept)
    for rules in (overrides, kept):
        rules.see(module.graph.nodes)
        rules.require_matches(spare_operators=True)

    context = Context(
        job.profile.traits,
        backend.annotated(),
        lambda: iter(samples),
        lambda node: not plan.choose(node),
        target=job.profile.capabilities,
    )
    fixes = PassManager([*loading.load(job.fixes), *_finish(backend)], context, out / DUMPS if job.dump else None)
    drifts = [] if model.quantized else list(_fix_float_graph(module, fixes, samples))
    if job.quantizer and not model.quantized:
        module = prepare_pt2e(module, Adapted(backend.quantizer(plan), settings))
        overrides.require_matches()
        rewrite.fill_values(module)
        fixes.run("prepared", module)
        for _ in eager.run(module, samples):
            pass
        module = convert_pt2e(module)
    if job.quantizer:
        rewrite.fill_values(module)
        fixes.run("converted", module)
    fixes.run("final", module)
    graphs.save(program := graphs.export(module), out)

    module = graphs.unlift(program)
    islands = () if context.target.takes_float else patterns.float_islands(module, context.stays_float)
    return QuantizeFacts(
        quantized=bool(job.quantizer),
        repairs=fixes.repairs,
        declines=fixes.declines,
        drifts=drifts,
        unfused=[_unfused(*pair) for pair in patterns.unfused_activations(module)],
        islands=[Island(origin=origins.of(node), op=origins.op_name(node)) for node in islands],
        kept_float=[origin.node for origin in origins.distinct(filter(context.stays_float, module.graph.nodes))],
        live_buffers=len(graphs.live_state(module)),
    )


def _finish(backend: Backend) -> list[loading.Pass]:
    """A plugin's `Backend.finish` is a pass like any other."""

    class Finish(loading.Function):
        point = "final"

    if type(backend).finish is Backend.finish:
        return []
    return [loading.Pass(f"{type(backend).__name__}.finish", Finish(backend.finish))]


def _plan(settings: QuantizerSpec, overrides: Rules[Override], kept: Rules[Rule]) -> Plan:
    default = Choice(settings.scheme, settings.per_channel)

    def choice(rule: Override) -> Choice | None:
        per_channel = default.per_channel if rule.per_channel is None else rule.per_channel
        return None if rule.scheme == "float" else Choice(rule.scheme or default.scheme, per_channel)

    def choose(node: Node) -> Choice | None:
        rule = overrides.last_match(node)
        return None if kept.last_match(node) else choice(rule) if rule else default

    others = dict.fromkeys([*map(choice, settings.overrides), *[None] * bool(kept.rules)])
    return Plan(default, [other for other in others if other != default], choose, settings.io)


def _fix_float_graph(module: GraphModule, fixes: PassManager, samples: Series) -> Iterator[Drift]:
    def results() -> list[eager.Sample]:
        return list(eager.run(module, samples.first(_DRIFT_SAMPLES)))

    before = results()
    for step in fixes.each("float", module):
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
