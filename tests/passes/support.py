"""Runs one pass from graph to graph, on the graph that the real toolchain has at its point."""

import copy
import dataclasses
import functools
from dataclasses import dataclass
from typing import get_args

import torch
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

from qpipe.fixes import Context
from qpipe.fixes.catalog import catalog
from qpipe.jobs import Selection
from qpipe.pipeline import profile
from qpipe.spec.sections import Spec
from qpipe.spec.target_section import Runtime
from qpipe.worker import backends
from qpipe.worker.analysis import scoring
from qpipe.worker.backends.base import Choice, Hooks, Plan
from qpipe.worker.backends.cortex_m import emulation
from qpipe.worker.ir import eager, floats, graphs, origins, qdq, rewrite
from qpipe.worker.passes import loading
from qpipe.worker.passes.manager import PassManager
from qpipe.worker.quantize import observers, ranges, tails
from qpipe.worker.quantize.adapter import with_observers
from qpipe.worker.steps.lower import lifted
from tests.passes.listing import listing

M55, U55, U85 = "cortex-m55", "ethos-u55-128", "ethos-u85-256"


def assert_same_function(before, after, min_db=100):
    """Compares two lists of outputs for each sample. By default they may differ by float rounding alone."""
    assert [[x.shape for x in sample] for sample in before] == [[x.shape for x in sample] for sample in after]
    assert min(scoring.sqnr_per_output(before, after)) >= min_db


class Function(nn.Module):
    def __init__(self, function, parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(*self.parts, x)


def model(function, *parts, shape=(1, 4, 6, 6)):
    """Gives a module and its inputs, as the zoo does. The function takes the parts, and then the input."""
    torch.manual_seed(0)
    return Function(function, parts).eval(), (torch.randn(shape),)


def layer(module, shape=(1, 4, 6, 6)):
    return model(lambda part, x: part(x), module, shape=shape)


def exported(module, examples):
    graph = graphs.unlift(torch.export.export(module.requires_grad_(False), examples, strict=False))
    origins.stamp(graph, lambda frames: ("model.py", 1))
    return graph


def operators(module):
    return [origins.op_name(node) for node in graphs.calls(module) if not qdq.is_conversion(node)]


@dataclass
class Rewritten:
    module: torch.fx.GraphModule
    before: list[str]
    after: list[str]
    notes: list[str | None]
    """Each repair has one."""
    declined: list[str]
    old_outputs: list
    new_outputs: list
    float_outputs: list
    title: str
    listings: tuple[str, str]

    @property
    def golden(self):
        """Gives the text of the graph before and after the pass, for a snapshot."""
        before, after = self.listings
        assert before != after, "a golden graph has to show what its pass does"
        return f"// before {self.title}\n{before}\n\n// after {self.title}\n{after}"


class _Host(torch.fx.Interpreter):
    """Uses the convolution that verification uses, since ExecuTorch's own reference cannot dilate."""

    def run_node(self, node):
        if not graphs.is_call(node, "quantized_conv2d_nhwc", "quantized_depthwise_conv2d_nhwc"):
            return super().run_node(node)
        values, out = self.fetch_args_kwargs_from_env(node)[0], torch.empty(graphs.shape(node), dtype=torch.int8)
        emulation.call(f"{graphs.schema(node).name}.out", [*values, out, out])
        return out


class _Reached(BaseException):
    """Ends the lowering from inside, past the toolchain's own handlers."""


def rewritten(name, model, target, *, earlier=(), scheme=None, kept=(), wide=(), samples=8, **options):
    """Runs the passes `earlier` on the way, with the operators `kept` in float and those in `wide` at 16 bits.

    `samples` is a count or a list.
    """
    try:
        _Flow(name, model, target, earlier, scheme, kept, wide, samples, options).go()
    except _Reached as reached:
        return reached.args[0]
    raise AssertionError(f"the flow never came to the point of {name}")


@functools.cache
def target_settings(target, scheme):
    section = {"name": "cortex-m4", "runtime": target} if target in get_args(Runtime) else {"name": target}
    keys = {"model": {"source": "any:thing"}, "data": {"calibration": {"random": True}}, "target": section}
    spec = Spec.model_validate({"qpipe": 1, "quantizer": scheme and {"scheme": scheme}, **keys})
    return profile.for_lowering(spec), spec.quantization


def calibrated(model, target, samples, *fixes, scheme=None, per_channel=True, coded=False):
    """Gives the graph with its observers and their ranges, and the fixes that changed something on the way."""
    profile, settings = target_settings(target, scheme)
    backend, choice, module = backends.for_profile(profile), Choice(settings.scheme, per_channel), exported(*model)
    context = Context(
        profile.traits,
        backend.annotated(),
        lambda: iter(samples),
        lambda _: False,
        target=profile.capabilities,
        choice=lambda _: choice,
    )
    manager = PassManager(
        loading.load(Selection(references=[catalog()[x].reference for x in fixes], options={})), context
    )
    observers.mark_coded_ports(module, [coded] * (len(model[1]) + len(graphs.outputs(module))))
    manager.run("float", module)
    module = with_observers(module, backend.quantizer(Plan(choice, [], lambda _: choice, "float")), settings)
    manager.run("prepared", module)
    tails.watch(module)
    observers.calibrate(module, samples)
    manager.run("calibrated", module)
    for observer in ranges.choosing(module):
        ranges.pin(observer, *observer.calculate_qparams())
    return module, {repair.fix for repair in manager.repairs}


def sqnr(converted, model, samples):
    return min(scoring.sqnr_per_output(eager.run(exported(*model), samples), eager.run(converted, samples)))


class _Flow:
    def __init__(self, name, model, target, earlier, scheme, kept, wide, samples, options):
        self.name, self.point, self.options = name, catalog()[name].point, options
        self.profile, self.settings = target_settings(target, scheme)
        self.backend, self.module = backends.for_profile(self.profile), exported(*model)
        torch.manual_seed(1)
        if isinstance(samples, int):
            samples = [tuple(torch.randn_like(x) * x.std() for x in model[1]) for _ in range(samples)]
        self.samples, self.title = samples, f"{name} on {target}"
        self.floats, self.earlier = list(eager.run(self.module, self.samples)), earlier

        def scheme_of(node):
            return "a16w8" if graphs.is_call(node, *wide) else self.settings.scheme

        def stays_float(node):
            return graphs.is_call(node, *kept) or floats.is_kept(node)

        self.others = [None, Choice("a16w8", True)] if wide else [None]
        self.context = Context(
            self.profile.traits,
            self.backend.annotated(),
            lambda: iter(self.samples),
            stays_float,
            target=self.profile.capabilities,
            choice=lambda node: None if stays_float(node) else Choice(scheme_of(node), True),
        )

    def go(self):
        self._at("float", module := self.module, self._outputs)
        choice = Choice(self.settings.scheme, True)
        plan = Plan(choice, self.others, self.context.choice, "float")
        module = with_observers(module, self.backend.quantizer(plan), self.settings)
        self._at("prepared", module, lambda x: self._outputs(self._converted(copy.deepcopy(x))))
        if self.point == "calibrated":
            tails.watch(module)
            observers.calibrate(module, self.samples)
            self._at("calibrated", module, lambda _: [])
        self._at("converted", module := self._converted(module), self._outputs)
        self._at("final", module, self._outputs)
        self._at("coded", module, self._outputs)
        hooks = Hooks(
            edge=self._at_edge,
            partitioned=lambda x: self._at("partitioned", x, lambda _: []),
            tosa=lambda x: self._at("tosa", x, lambda _: []),
            keeps_on_cpu=lambda _: False,
            only_copies=lambda _: False,
            options={},
        )
        self.backend.lower(graphs.export(module), hooks)

    def _outputs(self, module):
        return list(eager.run(module, self.samples))

    def _converted(self, module):
        self._outputs(module)
        rewrite.fill_values(module := convert_pt2e(module))
        return module

    def _at_edge(self, program):
        self.context = dataclasses.replace(self.context, **lifted(program))
        inputs = [node.name for node in program.graph.find_nodes(op="placeholder")]
        fixed = [self.context.weights[name] for name in inputs if name in self.context.weights]

        def outputs(module):
            samples = [] if self.context.state else [(*fixed, *x) for x in self.samples]
            return list(eager.run(module, samples, _Host(module).run))

        return self._at("edge", program.graph_module, outputs)

    def _manager(self, *names, **options):
        selection = Selection(references=[catalog()[name].reference for name in names], options=options)
        return PassManager(loading.load(selection), self.context)

    def _at(self, point, module, outputs):
        changed = self._manager(*self.earlier).run(point, module)
        if point != self.point:
            return changed
        before, old, manager = operators(module), outputs(module), self._manager(self.name, **{self.name: self.options})
        old_listing = listing(module, self.context)
        manager.run(point, module)
        listings = old_listing, listing(module, self.context)
        notes, declined = [x.note for x in manager.repairs], [x.why for x in manager.declines]
        results = old, outputs(module), self.floats
        raise _Reached(Rewritten(module, before, operators(module), notes, declined, *results, self.title, listings))
