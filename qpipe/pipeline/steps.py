"""The steps of a build: for each, its stage, the facts that it gives, and its job."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from qpipe import jobs, targets
from qpipe.facts import Facts
from qpipe.facts.model import CalibrationFacts, EvaluationFacts, ExportFacts, LowerFacts, QuantizeFacts
from qpipe.facts.numerics import ConfirmFacts, MeasureFacts, RunFacts, RunnerFacts, TraceFacts, Written
from qpipe.facts.program import ProgramFacts
from qpipe.fixes.catalog import select
from qpipe.host import vulkan
from qpipe.jobs import Artifact, Job
from qpipe.pipeline import profile
from qpipe.spec.sections import DataSpec, Spec

STAGES = ("export", "quantize", "lower", "serialize", "verify")
_PROBES = DataSpec(random=True)


@dataclass(frozen=True)
class Definition:
    stage: str
    facts: type[Facts]


STEPS = {
    "export": Definition("export", ExportFacts),
    "calibration": Definition("quantize", CalibrationFacts),
    "evaluation": Definition("verify", EvaluationFacts),
    "quantize": Definition("quantize", QuantizeFacts),
    "measure": Definition("verify", MeasureFacts),
    "lower": Definition("lower", LowerFacts),
    "probe": Definition("serialize", Written),
    "serialize": Definition("serialize", ProgramFacts),
    "evaluate": Definition("verify", RunFacts),
    "confirm": Definition("verify", ConfirmFacts),
    "runner": Definition("verify", RunnerFacts),
    "trace": Definition("verify", TraceFacts),
    "bundle": Definition("serialize", Written),
}


class Steps:
    """Makes each step's job from the spec and from the artifacts of the steps before it."""

    def __init__(self, spec: Spec, done: Mapping[str, Artifact], folder: str, dump: bool = False) -> None:
        self.spec, self.done, self.folder, self.dump = spec, done, folder, dump
        self.delegate = targets.delegate_of(spec.target.kind) or targets.DelegateKind("")
        self.quantizing, self.lowering = profile.for_quantizing(spec), profile.for_lowering(spec)

    def phases(self) -> list[list[str]]:
        """Steps in groups that can run side by side. The checks judge between groups."""
        spec, verify = self.spec, self.spec.verify.enabled
        phases = [
            ["export"],
            ["calibration", *["evaluation"] * bool(spec.data.evaluation)],
            ["quantize"],
            ["measure", "lower"],
            ["probe"] if self._has_streams else [],
            ["serialize"],
            ["evaluate"] * verify,
            ["confirm"] * (verify and self.delegate.is_compiled),
            ["runner"] * (verify and bool(spec.verify.command)),
        ]
        return [phase for phase in phases if phase]

    def job(self, name: str) -> Job:
        make: Callable[[], Job] = getattr(self, f"_{name}")
        return make()

    @property
    def _has_streams(self) -> bool:
        return self.delegate.has_streams

    @property
    def _samples(self) -> Artifact:
        return self.done["evaluation" if self.spec.data.evaluation else "calibration"]

    def _export(self) -> Job:
        return jobs.Export(model=self.spec.model, seed=self.spec.seed)

    def _data(self, role: str, data: DataSpec) -> Job:
        return jobs.Samples(role=role, data=data, export=self.done["export"], seed=self.spec.seed)

    def _calibration(self) -> Job:
        return self._data("calibration", self.spec.data.calibration or _PROBES)

    def _evaluation(self) -> Job:
        return self._data("evaluation", self.spec.data.evaluation or _PROBES)

    def _shared(self, target: jobs.Profile, *points: str) -> dict[str, Any]:
        return {
            "export": self.done["export"],
            "profile": target,
            "keep_on_cpu": self.spec.partitioner.keep_on_cpu,
            "fixes": select(self.spec.fixes, target.traits, bool(self.spec.quantization), *points),
            "dump": self.dump,
        }

    def _quantize(self) -> Job:
        shared = self._shared(self.quantizing, "float", "prepared", "converted", "final")
        return jobs.Quantize(calibration=self.done["calibration"], quantizer=self.spec.quantization, **shared)

    def _measure(self) -> Job:
        return jobs.Measure(
            export=self.done["export"],
            quantize=self.done["quantize"],
            samples=self._samples,
            held_out=bool(self.spec.data.evaluation),
            metric=self.spec.verify.metric,
        )

    def _lower(self) -> Job:
        return jobs.Lower(
            quantize=self.done["quantize"],
            io=self.spec.quantization.io if self.spec.quantization else "float",
            etrecord="etrecord" in self.spec.outputs,
            **self._shared(self.lowering, "edge", "partitioned", "tosa"),
        )

    def _probe(self) -> Job:
        if self.spec.verify.enabled:
            return jobs.Probe(lower=self.done["lower"], samples=self.done["calibration"], shim=self.done["shim"])
        return jobs.Probe(lower=self.done["lower"], samples=None, shim=None)

    def _serialize(self) -> Job:
        return jobs.Serialize(
            lower=self.done["lower"],
            profile=self.lowering,
            vela=profile.vela(self.spec.target),
            probe=self.done["probe"] if self._has_streams else None,
            fixes=select(self.spec.fixes, self.lowering.traits, bool(self.spec.quantization), "vela"),
        )

    def _execution(self) -> dict[str, Any]:
        return {
            "program": self.done["serialize"],
            "lower": self.done["lower"],
            "samples": self._samples,
            "shim": self.done.get("shim"),
            "vulkan": self.delegate.runs_in == "vulkan" and vulkan.available(),
        }

    def _evaluate(self) -> Job:
        execution = self._execution()
        streams = [delegate.stream for delegate in self.done["serialize"].facts(ProgramFacts).delegates]
        if self._has_streams and all(stream and stream.samples and not stream.fault for stream in streams):
            # Streams that compute their graphs give the same outputs, whatever Vela's settings were.
            # Such builds share this step, and `confirm` ties each one's bytes to it.
            execution["program"] = Artifact(self.done["serialize"].folder, self.done["lower"].identity)
        return jobs.Evaluate(measure=self.done["measure"], metric=self.spec.verify.metric, **execution)

    def _confirm(self) -> Job:
        return jobs.Confirm(evaluate=self.done["evaluate"], **self._execution())

    def _runner(self) -> Job:
        verify = self.spec.verify
        return jobs.Runner(
            program=self.done["serialize"],
            lower=self.done["lower"],
            samples=self._samples,
            measure=self.done["measure"],
            metric=verify.metric,
            command=verify.command,
            folder=self.folder,
            timeout=verify.timeout,
            count=verify.samples,
        )

    def _bundle(self) -> Job:
        return jobs.Bundle(**self._execution())

    def _trace(self) -> Job:
        run = self.done["evaluate"].facts(RunFacts) if "evaluate" in self.done else None
        return jobs.Trace(
            export=self.done["export"],
            quantize=self.done["quantize"],
            diverges=bool(run and any(output.worst.steps > output.worst.rounding for output in run.outputs)),
            **self._execution(),
        )
