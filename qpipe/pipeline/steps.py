"""Declares each step once, with its stage, its facts, its parents and its job."""

from typing import Any

from qpipe import jobs, targets
from qpipe.c_api.names import Naming
from qpipe.facts import FORWARD
from qpipe.facts.board import BoardFacts
from qpipe.facts.diagnosis import LossFacts, ScratchFacts
from qpipe.facts.firmware import EmulationFacts
from qpipe.facts.model import CalibrationFacts, EvaluationFacts, ExportFacts, LowerFacts, QuantizeFacts, RangeFacts
from qpipe.facts.numerics import (
    BaselineFacts,
    ConfirmFacts,
    FeedFacts,
    MeasureFacts,
    RunFacts,
    RunnerFacts,
    SelfTestFacts,
    SensitivityFacts,
    TraceFacts,
    Written,
)
from qpipe.facts.precision import RankingFacts, RecoveryFacts
from qpipe.facts.program import CompiledStreams, ProgramFacts
from qpipe.fixes import catalog
from qpipe.host import clang, qemu, shim
from qpipe.jobs import Artifact, Job, Profile
from qpipe.pipeline import profile
from qpipe.pipeline.graph import Request, step
from qpipe.spec.sections import DataSpec, Spec
from qpipe.targets import DelegateKind


def _delegate(spec: Spec) -> DelegateKind:
    return targets.delegate_of(spec.target.kind) or DelegateKind("none")


def _passes(request: Request, target: Profile, *points: str) -> dict[str, Any]:
    return {"fixes": catalog.select(request.spec, target, *points), "dump": request.dump}


def _host(request: Request) -> dict[str, Any]:
    """Gives the fields of a job that runs the program."""
    return {
        "shim": request.shim if request.spec.target.family.needs_shim else None,
        "native": targets.runs_natively([_delegate(request.spec)]),
    }


def _samples(role: str, spec: Spec, export: Artifact) -> Job:
    """A method without evaluation data is verified on its calibration data, and in a float build on random samples."""
    chosen = {name: getattr(data, role) or data.calibration for name, data in spec.datasets.items()}
    own, further = chosen.pop(FORWARD) or DataSpec(random=True), {name: x for name, x in chosen.items() if x}
    pixels = spec.ports.only("mean", "std")
    return jobs.Samples(role=role, data=own, methods=further, seed=spec.seed, interface=pixels, export=export)


def _preparing(request: Request, *points: str) -> dict[str, Any]:
    """Gives the fields of a job of the quantize stage, which may run the passes of some points."""
    spec, target = request.spec, profile.for_quantizing(request.spec)
    fields: dict[str, Any] = {
        "profile": target,
        "keep_on_cpu": spec.partitioner.keep_on_cpu,
        "quantizer": spec.quantization,
        "interface": spec.ports.only("dtype", "mean", "std"),
    }
    return fields | _passes(request, target, *points) if points else fields


@step("export", ExportFacts)
def export(request: Request) -> Job:
    spec = request.spec
    methods = [jobs.Entry(name=name, inputs=method.inputs) for name, method in spec.methods.items()]
    return jobs.Export(model=spec.model, methods=methods, feeds=spec.ports.feeds, seed=spec.seed)


@step("quantize", CalibrationFacts, export=export)
def calibration(request: Request, **parents: Any) -> Job:
    return _samples("calibration", request.spec, **parents)


@step("verify", EvaluationFacts, wanted=lambda spec: any(x.evaluation for x in spec.datasets.values()), export=export)
def evaluation(request: Request, **parents: Any) -> Job:
    return _samples("evaluation", request.spec, **parents)


_SAMPLES = evaluation, calibration


@step("verify", BaselineFacts, export=export, calibration=calibration, evaluation=evaluation)
def baseline(request: Request, **parents: Any) -> Job:
    return jobs.Baseline(metric=request.spec.verify.metric, **parents)


@step("quantize", RangeFacts, wanted=lambda spec: spec.quantization, export=export, calibration=calibration)
def calibrate(request: Request, **parents: Any) -> Job:
    fields = _preparing(request, "float", "prepared", "calibrated")
    # A fix from elsewhere may ask for a weight's bits.
    if all((x.module or "").startswith("qpipe.") for x in fields["fixes"].references):
        fields["quantizer"] = fields["quantizer"].for_calibration()
    return jobs.Calibrate(**fields, **parents)


_CALIBRATED: dict[str, Any] = {"export": export, "calibration": calibration, "ranges": calibrate}


@step("quantize", RecoveryFacts, wanted=lambda spec: spec.recover != "off", **_CALIBRATED)
def recover(request: Request, **parents: Any) -> Job:
    return jobs.Recover(mode=request.spec.recover, **_preparing(request), **parents)


@step("quantize", RankingFacts, **_CALIBRATED)
def rank(request: Request, **parents: Any) -> Job:
    return jobs.Rank(recovers=request.spec.recover != "off", chooses_weights=True, **_preparing(request), **parents)


@step("quantize", RankingFacts, **_CALIBRATED)
def rank_activations(request: Request, **parents: Any) -> Job:
    return jobs.Rank(recovers=request.spec.recover != "off", chooses_weights=False, **_preparing(request), **parents)


@step("quantize", QuantizeFacts, recovery=recover, **_CALIBRATED)
def quantize(request: Request, **parents: Any) -> Job:
    return jobs.Quantize(**_preparing(request, "float", "converted", "final"), **parents)


@step("verify", MeasureFacts, export=export, baseline=baseline, samples=_SAMPLES, quantize=quantize)
def measure(request: Request, **parents: Any) -> Job:
    return jobs.Measure(held_out=request.spec.is_held_out, metric=request.spec.verify.metric, **parents)


@step("lower", LowerFacts, export=export, quantize=quantize)
def lower(request: Request, **parents: Any) -> Job:
    spec, lines = request.spec, parents["export"].folder / jobs.LINES
    fields = _passes(request, target := profile.for_lowering(spec), "coded", "edge", "partitioned", "tosa") | {
        "profile": target,
        "keep_on_cpu": spec.partitioner.keep_on_cpu,
        "etrecord": lines if "etrecord" in spec.outputs else None,
        "constant_methods": spec.firmware.constant_methods,
    }
    return jobs.Lower(io=spec.io, interface=spec.ports, **fields, **parents)


@step("serialize", Written, wanted=lambda spec: _delegate(spec).has_streams, samples=calibration, lower=lower)
def probe(request: Request, samples: Artifact, lower: Artifact) -> Job:
    if request.spec.verify.enabled:
        return jobs.Probe(lower=lower, samples=samples, shim=request.shim)
    return jobs.Probe(lower=lower, samples=None, shim=None)


def _has_feeds_in_c(spec: Spec) -> bool:
    return bool(spec.ports.feeds) and (spec.has_c_api or "c-array" in spec.outputs)


@step("serialize", FeedFacts, wanted=_has_feeds_in_c, samples=_SAMPLES, lower=lower)
def feeds(request: Request, **parents: Any) -> Job:
    return jobs.Feeds(**parents)


def _serializing(spec: Spec) -> dict[str, Any]:
    target = profile.for_lowering(spec)
    return {
        "profile": target,
        "compiler": spec.target.family.compiler_settings(spec.target),
        "fixes": catalog.select(spec, target, "compiled", "vela", "program"),
        "overlay": spec.firmware.overlay and not spec.target.is_standalone,
    }


def _generating(request: Request, **parents: Any) -> Job:
    spec, target = request.spec, request.spec.target
    compiler, budget = spec.firmware.compiler, request.budget
    return jobs.Generate(
        profile=profile.for_generating(spec),
        npu=target.family.npu_setting(target),
        naming=Naming.of(spec),
        target=target.name,
        core=target.core,
        isa=target.instruction_set,
        firmware=spec.firmware.model_copy(update={"compiler": None}),
        c_compiler=compiler,
        compiler_version=compiler and clang.version(compiler),
        qemu=qemu.version() if target.instruction_set == "mve" else None,
        optimise=target.optimise,
        most_ram=budget.ram if budget.is_set else None,
        most_total_ram=budget.total_ram if budget.is_set else None,
        **parents,
    )


_LOWERED: dict[str, Any] = {"samples": calibration, "lower": lower, "feeds": feeds}


def _is_standalone_with_npu(spec: Spec) -> bool:
    return spec.target.is_standalone and _delegate(spec).has_streams


@step("serialize", CompiledStreams, wanted=_is_standalone_with_npu, probe=probe, lower=lower)
def streams(request: Request, **parents: Any) -> Job:
    return jobs.CompileStreams(**_serializing(request.spec), **parents)


@step("serialize", CompiledStreams, wanted=_is_standalone_with_npu, lower=lower)
def unchecked_streams(request: Request, **parents: Any) -> Job:
    return jobs.CompileStreams(probe=None, **_serializing(request.spec), **parents)


@step("serialize", ProgramFacts, probe=probe, streams=streams, **_LOWERED)
def serialize(request: Request, probe: Artifact | None, **parents: Any) -> Job:
    if request.spec.target.is_standalone:
        return _generating(request, **parents)
    return jobs.Serialize(probe=probe, lower=parents["lower"], **_serializing(request.spec))


@step("serialize", ProgramFacts, streams=unchecked_streams, **_LOWERED)
def estimate(request: Request, **parents: Any) -> Job:
    if request.spec.target.is_standalone:
        return _generating(request, **parents)
    return jobs.QuickSerialize(probe=None, lower=parents["lower"], **_serializing(request.spec))


_PROGRAM: dict[str, Any] = {"samples": _SAMPLES, "lower": lower, "program": serialize}


_REFERENCES: dict[str, Any] = {"baseline": baseline, "measure": measure}


@step("verify", RunFacts, wanted=lambda spec: spec.verify.enabled, export=export, **_REFERENCES, **_PROGRAM)
def evaluate(request: Request, **parents: Any) -> Job:
    return jobs.Evaluate(metric=request.spec.verify.metric, **_host(request), **parents)


def _is_emulated(spec: Spec) -> bool:
    return spec.verify.enabled and spec.target.is_standalone


@step("verify", EmulationFacts, wanted=_is_emulated, samples=calibration, lower=lower, program=serialize)
def emulate(request: Request, **parents: Any) -> Job:
    return jobs.Emulate(profile=profile.for_generating(request.spec), **parents)


def _needs_confirming(spec: Spec) -> bool:
    """A command stream is evaluated itself. Another blob may have been evaluated through its graph."""
    return spec.verify.enabled and _delegate(spec).is_compiled and not _delegate(spec).has_streams


@step("verify", ConfirmFacts, wanted=_needs_confirming, evaluate=evaluate, **_PROGRAM)
def confirm(request: Request, **parents: Any) -> Job:
    return jobs.Confirm(**_host(request), **parents)


def _has_runner(spec: Spec) -> bool:
    return spec.verify.enabled and bool(spec.verify.command)


# A board may answer differently tomorrow, so it is asked every time.
@step("verify", RunnerFacts, wanted=_has_runner, cached=False, **_REFERENCES, **_PROGRAM)
def runner(request: Request, **parents: Any) -> Job:
    verify = request.spec.verify
    return jobs.Runner(
        metric=verify.metric,
        command=verify.command,
        folder=request.runner_folder,
        timeout=verify.timeout or 600,
        count=verify.samples,
        **parents,
    )


@step("serialize", Written, **_PROGRAM)
def bundle(request: Request, **parents: Any) -> Job:
    return jobs.Bundle(**_host(request), **parents)


@step("serialize", SelfTestFacts, measure=measure, **_PROGRAM)
def self_test(request: Request, **parents: Any) -> Job:
    if not (request.spec.verify.enabled or shim.compiler()):
        return jobs.SelfTest(shim=None, native=False, **parents)
    return jobs.SelfTest(**_host(request), **parents)


def _has_board(spec: Spec) -> bool:
    return spec.verify.enabled and bool(spec.verify.port)


_ON_THE_HOST: dict[str, Any] = {"evaluate": evaluate, "self_test": self_test, **_REFERENCES}


@step("verify", BoardFacts, wanted=_has_board, cached=False, **_ON_THE_HOST, **_PROGRAM)
def validate(request: Request, **parents: Any) -> Job:
    verify = request.spec.verify
    link: dict[str, Any] = {"port": verify.port, "baud": verify.baud, "timeout": verify.timeout}
    return jobs.Validate(metric=verify.metric, count=verify.samples, **link, **parents)


_EXPERIMENTS: dict[str, Any] = {"recovery": recover, "samples": _SAMPLES, **_CALIBRATED}


@step("verify", LossFacts, **_EXPERIMENTS, **_REFERENCES)
def diagnose(request: Request, **parents: Any) -> Job:
    return jobs.Diagnose(**_preparing(request), **parents)


@step("verify", ScratchFacts, program=serialize, lower=lower)
def scratch(request: Request, **parents: Any) -> Job:
    return jobs.Scratch(**parents)


@step("verify", SensitivityFacts, quantize=quantize, **_EXPERIMENTS)
def sensitivity(request: Request, **parents: Any) -> Job:
    return jobs.Sensitivity(**_preparing(request), **parents)


@step("verify", TraceFacts, sensitivity=sensitivity, quantize=quantize, evaluate=evaluate, **_PROGRAM)
def trace(request: Request, evaluate: Artifact | None, **parents: Any) -> Job:
    outputs = evaluate.facts(RunFacts).outputs if evaluate else []
    parents["clock"] = request.spec.target.clock
    if any(output.worst.steps > output.worst.rounding for output in outputs):
        return jobs.Trace(diverges=True, **_host(request), **parents)
    return jobs.Trace(diverges=False, shim=None, native=False, **parents)


BEFORE_QUANTIZING = (export, calibration, evaluation, baseline)
BEFORE_LOWERING = (*BEFORE_QUANTIZING, measure)
JUDGED = (*BEFORE_LOWERING, serialize, evaluate, emulate, confirm, runner, feeds)
"""These, where they are wanted, and their ancestors give the facts for a verdict, and for the headers."""
