"""Sets up what the steps of the quantize stage share: the spec's rules, the samples and the passes."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from torch.fx import GraphModule, Node

from qpipe.errors import StageError, UsageError
from qpipe.facts.interface import wanted
from qpipe.facts.model import ExportFacts
from qpipe.fixes import Context
from qpipe.jobs import Artifact, Preparing, Selection
from qpipe.spec.quantizer_section import QuantizerSpec
from qpipe.targets import GENERATED_C
from qpipe.worker import backends
from qpipe.worker.analysis import choices
from qpipe.worker.analysis.fidelity import Split
from qpipe.worker.backends.base import Backend
from qpipe.worker.frontend import ending
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.ir import detection, eager, graphs, iterations, origins
from qpipe.worker.passes import loading
from qpipe.worker.passes.manager import PassManager
from qpipe.worker.process import usercode
from qpipe.worker.quantize import adapter, observers, pixels, plan, simulation, unrounded, weights
from qpipe.worker.quantize.rules import Rules
from qpipe.worker.quantize.weights import Weight


class Preparation:
    def __init__(self, job: Preparing) -> None:
        self.job, self.model, self.backend = job, job.export.facts(ExportFacts), backends.for_profile(job.profile)
        self.settings, self._samples = job.quantizer or QuantizerSpec(), Series(job.calibration.folder / "inputs")
        if self.model.quantized and not job.quantizer:
            hint = "choose a target with integer kernels and leave `quantizer:` out, or name the float model"
            raise UsageError("the model is quantized already, and this build is float", hint=hint, key=("target",))
        if self.model.quantized and _asks_for_more(self.settings):
            hint = "for such a model, `quantizer:` takes only io, and scheme to say what it was quantized with"
            raise UsageError("the model is quantized already", hint=hint, key=("quantizer",))
        self.ports = wanted(self.model, job.interface, self.settings.io)
        is_given = job.interface.inputs or job.interface.outputs or any(x.scale for side in self.ports for x in side)
        self.has_own_types = bool(is_given) or iterations.is_needed(self.model)
        if self.has_own_types:  # a quantizer knows only one type for all ports
            self.settings = self.settings.model_copy(update={"io": "float"})
        self.pixels = {index: port for index, port in enumerate(self.ports.inputs) if port.mean}
        self.overrides = Rules(self.settings.overrides, self.model.modules, ("quantizer", "overrides"))
        self._kept = Rules(job.keep_on_cpu, self.model.modules, ("partitioner", "keep_on_cpu"))
        self.plan = plan.from_spec(self.settings, self.overrides, self._kept)

    def passes(self, fixes: Selection, dumps: Path | None) -> PassManager:
        usercode.seed(0)  # for a fix that draws numbers
        context = Context(
            self.job.profile.traits,
            self.backend.annotated(),
            self.samples,
            self.stays_float,
            target=self.job.profile.capabilities,
            choice=lambda node: self.plan.choose(node) if self.job.quantizer else None,
            weight_bits=self.plan.weight_bits,
            rounds_twice=self.model.rounds_twice,
        )
        return PassManager([*loading.load(fixes), *_finish(self.backend)], context, dumps)

    def stays_float(self, node: Node) -> bool:
        return not self.plan.choose(node)

    def float_graph(self) -> GraphModule:
        module = self._load(self.job.export)
        if GENERATED_C not in self.job.profile.traits:
            _refuse_nms(module)
        pixels.normalize(module, self.pixels)
        for rules in (self.overrides, self._kept):
            rules.see(module.graph.nodes)
            rules.require_matches(spare_operators=True)
        return module

    def unfolded_graph(self, calibrated: Artifact, *, scores: bool = False) -> tuple[GraphModule, list[Weight]]:
        """Loads the graph that calibration saved, and gives each of its weights its bits."""
        module = choices.with_scores(self._load(calibrated)) if scores else self._load(calibrated)
        learned = weights.settle(module, self.plan.weight_bits)
        calls = (*(call for weight in learned for call in weight.calls), *self._tables(module))
        self.overrides.see(module.graph.nodes)
        self.overrides.require_among(calls, lambda x: x.sets_only_bits, "quantized convolution or linear layer")
        return module, learned

    def simulated_graph(self, calibrated: Artifact) -> tuple[GraphModule, list[Weight], Split]:
        """Prepares that graph for a `Simulation`. Its outputs are all real values."""
        module, learned = self.unfolded_graph(calibrated, scores=True)
        simulation.fake_quantize(module)
        return module, learned, Split.of(len(self._samples))

    def _load(self, artifact: Artifact) -> GraphModule:
        module = graphs.unlift(graphs.load(artifact))
        observers.mark_coded_ports(module, [port.dtype != "float32" for side in self.ports for port in side])
        unrounded.mark_wide_inputs(module, [self.has_own_types and x.dtype == "int16" for x in self.ports.inputs])
        return module

    def samples(self) -> Iterator[eager.Sample]:
        """Yields the calibration samples, as the graph takes them."""
        return (eager.with_event(map(pixels.as_taken, x, self.ports.inputs), eager.event_of(x)) for x in self._samples)

    def with_observers(self, module: GraphModule) -> GraphModule:
        ports, own = self.ports if self.has_own_types else None, self.plan
        if has_floats := any(map(self.stays_float, graphs.calls(module))):
            unrounded.keep_moves(module, self.stays_float)
            own = dataclasses.replace(own, others=list(dict.fromkeys([*own.others, None])))
        module = adapter.with_observers(module, self.backend.quantizer(own), self.settings, ports)
        if has_floats:
            unrounded.bypass_observers(module, self.stays_float)
        self.overrides.require_matches()
        if self.job.profile.capabilities.takes_float:  # elsewhere `cpu-fallback` names what stays in float
            quantized = {*filter(adapter.is_annotated, graphs.calls(module)), *self._tables(module)}
            self.overrides.require_honoured(graphs.calls(module), quantized, lambda x: x.scheme != "float")
        return module

    def _tables(self, module: GraphModule) -> list[Node]:
        """Lists the embeddings that will be quantized by a fix of the conversion."""
        return graphs.calls(module, "embedding") if self.job.profile.capabilities.takes_float else []


def _refuse_nms(module: GraphModule) -> None:
    for node in module.graph.find_nodes(op="call_function", target=detection.nms):
        ends = ", ".join(ending.suggestion(node)) or "MODULE"
        raise StageError(
            "ExecuTorch has no kernel for non-maximum suppression",
            hint=f"use `runtime: standalone` on a Cortex-M, or end the program before it: model: {{until: [{ends}]}}",
            call=origins.call_of(node),
        )


def _asks_for_more(settings: QuantizerSpec) -> bool:
    """Tells whether the spec asks for more than a model that came quantized can do."""
    others = settings.model_fields_set - {"io", "scheme", "recover"}
    return bool(others) or settings.recover == "on"


def _finish(backend: Backend) -> list[loading.LoadedPass]:
    """A plugin's `Backend.finish` is a pass like any other."""

    class Finish(loading.FunctionFix):
        point = "final"

    if type(backend).finish is Backend.finish:
        return []
    return [loading.LoadedPass(f"{type(backend).__name__}.finish", Finish(backend.finish))]
