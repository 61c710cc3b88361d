"""The way from the exported graph to one with observers.

Calibration, recovery and conversion each go it, since a graph with observers cannot be saved. The later ones leave out
the passes that had nothing to do in the first, unless a fix of the user's might give them something.
"""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from torch.fx import GraphModule, Node

from qpipe.errors import StageError, UsageError
from qpipe.facts.interface import wanted
from qpipe.facts.model import ExportFacts, RangeFacts
from qpipe.fixes import Context
from qpipe.jobs import DUMPS, Artifact, Preparing
from qpipe.spec.quantizer_section import QuantizerSpec
from qpipe.worker import backends
from qpipe.worker.analysis import choices
from qpipe.worker.analysis.fidelity import Split
from qpipe.worker.backends.base import Backend
from qpipe.worker.frontend.data.series import Series
from qpipe.worker.ir import eager, graphs, iterations
from qpipe.worker.passes import loading
from qpipe.worker.passes.manager import PassManager
from qpipe.worker.process import usercode
from qpipe.worker.quantize import adapter, observers, pixels, plan, ranges, unrounded, weights
from qpipe.worker.quantize.rules import Rules
from qpipe.worker.quantize.weights import Weight


class Preparation:
    def __init__(self, job: Preparing, out: Path, calibrated: Artifact | None = None) -> None:
        usercode.seed(0)  # so that a fix which draws numbers draws the same ones both times
        self.model, self.backend = job.export.facts(ExportFacts), backends.for_profile(job.profile)
        self.module, self._samples = graphs.unlift(graphs.load(job.export)), Series(job.calibration.folder / "inputs")
        self.settings = job.quantizer or QuantizerSpec()
        if self.model.quantized and (not job.quantizer or _asks_for_more(self.settings)):
            hint = "for such a model, `quantizer:` takes only io, and scheme to say what it was quantized with"
            raise UsageError("the model is quantized already", hint=hint, key=("quantizer",))
        self.ports = wanted(self.model, job.interface, self.settings.io)
        self.has_own_types = bool(job.interface.inputs or job.interface.outputs) or iterations.is_needed(self.model)
        if self.has_own_types:  # a quantizer knows only one type for all ports
            self.settings = self.settings.model_copy(update={"io": "float"})
        self.pixels = {index: port for index, port in enumerate(self.ports.inputs) if port.mean}
        pixels.normalize(self.module, self.pixels)
        observers.mark_coded_ports(self.module, [port.dtype != "float32" for side in self.ports for port in side])
        self.overrides = Rules(self.settings.overrides, self.model.modules, ("quantizer", "overrides"))
        kept = Rules(job.keep_on_cpu, self.model.modules, ("partitioner", "keep_on_cpu"))
        self.plan = plan.from_spec(self.settings, self.overrides, kept)
        for rules in (self.overrides, kept):
            rules.see(self.module.graph.nodes)
            rules.require_matches(spare_operators=True)
        context = Context(
            job.profile.traits,
            self.backend.annotated(),
            self.samples,
            lambda node: not self.plan.choose(node),
            target=job.profile.capabilities,
            choice=lambda node: self.plan.choose(node) if job.quantizer else None,
            weight_bits=self.plan.weight_bits,
        )
        passes = [*loading.load(job.fixes), *_finish(self.backend)]
        self.passes = PassManager(passes, context, out / DUMPS if job.dump else None)

    def samples(self) -> Iterator[eager.Sample]:
        """The calibration samples, as the graph takes them."""
        return (eager.with_event(map(pixels.as_taken, x, self.ports.inputs), eager.event_of(x)) for x in self._samples)

    def with_observers(self) -> GraphModule:
        """Between the passes of the points `float` and `prepared`."""
        ports = self.ports if self.has_own_types else None
        stays_float, own = self.passes.context.stays_float, self.plan
        if has_floats := any(map(stays_float, graphs.calls(self.module))):
            unrounded.keep_moves(self.module, stays_float)
            own = dataclasses.replace(own, others=list(dict.fromkeys([*own.others, None])))
        module = adapter.with_observers(self.module, self.backend.quantizer(own), self.settings, ports)
        if has_floats:
            unrounded.bypass_observers(module, stays_float)
        self.overrides.require_matches()
        if self.passes.context.target.takes_float:  # elsewhere `cpu-fallback` names what stays in float
            quantized = {*filter(adapter.is_annotated, graphs.calls(module)), *self._tables(module)}
            self.overrides.require_honoured(graphs.calls(module), quantized, lambda x: x.scheme != "float")
        return module

    def _tables(self, module: GraphModule) -> list[Node]:
        """The embeddings that will be quantized by a fix of the conversion."""
        return graphs.calls(module, "embedding") if self.passes.context.target.takes_float else []

    def prepared(self) -> GraphModule:
        """Through the passes of both points."""
        self.passes.run("float", self.module)
        self.passes.run("prepared", module := self.with_observers())
        return module

    def restore(self, prepared: GraphModule, calibrated: Artifact) -> None:
        """Give the graph its ranges."""
        if ranges.digest(prepared) != calibrated.facts(RangeFacts).graph:
            hint = "a fix of your own has to do the same on every run; seed whatever it draws"
            raise StageError("the graph is not the one that was calibrated", hint=hint, key=("fixes", "enable"))
        ranges.restore(prepared, calibrated.folder, next(self.samples()))

    def learned_weights(self, restored: GraphModule) -> list[Weight]:
        """Each with its bits."""
        learned = weights.settle(restored, self.plan.weight_bits)
        calls = (*(call for weight in learned for call in weight.calls), *self._tables(restored))
        self.overrides.require_among(calls, lambda x: x.sets_only_bits, "quantized convolution or linear layer")
        return learned

    def calibrated(self, calibrated: Artifact) -> tuple[GraphModule, list[Weight], Split]:
        """For a step that measures the graph before conversion. Its outputs are all real values."""
        self.restore(module := self.prepared(), calibrated)
        module = choices.with_scores(module)
        return module, self.learned_weights(module), Split.of(len(self._samples))


def _asks_for_more(settings: QuantizerSpec) -> bool:
    """Than a model that came quantized can do."""
    others = settings.model_fields_set - {"io", "scheme", "recover"}
    return bool(others) or settings.recover == "on"


def _finish(backend: Backend) -> list[loading.LoadedPass]:
    """A plugin's `Backend.finish` is a pass like any other."""

    class Finish(loading.FunctionFix):
        point = "final"

    if type(backend).finish is Backend.finish:
        return []
    return [loading.LoadedPass(f"{type(backend).__name__}.finish", Finish(backend.finish))]
