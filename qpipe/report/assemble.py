"""Gathers a build's facts into its report."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from qpipe.cache.keys import file_digest
from qpipe.checks import Evidence, Verdict
from qpipe.facts import FORWARD, places, requirements
from qpipe.facts.model import CalibrationFacts, EvaluationFacts, ExportFacts, LowerFacts, QuantizeFacts, RangeFacts
from qpipe.facts.numerics import MeasureFacts, RunFacts
from qpipe.facts.precision import PrecisionFacts, RecoveryFacts
from qpipe.facts.program import ProgramFacts
from qpipe.facts.search import SearchFacts
from qpipe.fixes.catalog import catalog
from qpipe.host.tools import versions
from qpipe.jobs import SOURCES
from qpipe.pipeline import steps
from qpipe.pipeline.builder import Build
from qpipe.report import edges, metrics
from qpipe.report.documents import (
    AppliedFix,
    DataSummary,
    DelegateSummary,
    MethodSummary,
    OutputQuality,
    PteFile,
    Report,
    SourceFiles,
    Stage,
)
from qpipe.spec.sections import Preprocess


def assemble(build: Build, verdict: Verdict, folder: Path) -> Report:
    evidence, spec = build.evidence, build.project.spec
    program, methods = evidence.get(ProgramFacts), {name: _method(build, name) for name in spec.datasets}
    values, provenance = metrics.gather(evidence)
    pte = program and PteFile(path=str(folder / f"{spec.name}.pte"), sha256=program.sha256, bytes=program.bytes)
    sources = program and _sources(build, program)
    return Report(
        status="passed" if verdict.passed else "failed",
        checks=verdict.checks,
        findings=verdict.findings,
        requires=requirements.of(program) if program else {},
        name=spec.name,
        target=spec.target.name,
        pte=None if sources else pte,
        sources=sources,
        stages=list(_stages(build)),
        fixes=list(applied_fixes(evidence)),
        notes=list(edges.notes(evidence)),
        search=evidence.get(SearchFacts),
        precision=evidence.get(PrecisionFacts),
        recovery=evidence.get(RecoveryFacts),
        reference="quantized" if evidence[ExportFacts].quantized else "float",
        **dict(methods[FORWARD]) | {"metrics": values},
        provenance=provenance,
        error_growth=run.growth if (run := evidence.get(RunFacts)) else [],
        methods=methods if spec.methods else {},
        folder=str(folder),
        spec=spec.model_copy(update={"quantizer": spec.quantization or "none"}).model_dump(
            mode="json", context=build.project.path.parent
        ),
        versions=versions(spec.target.family.tools),
    )


def _sources(build: Build, program: ProgramFacts) -> SourceFiles | None:
    if not (firmware := program.firmware):
        return None
    files = {name: file_digest(build.folder(steps.serialize) / SOURCES / name) for name in firmware.files}
    has_state = any(method.state for method in program.methods)
    return SourceFiles(sha256=program.sha256, symbol=firmware.symbol, files=files, has_state=has_state)


def _method(build: Build, name: str) -> MethodSummary:
    evidence = build.evidence
    ports = (evidence.get(LowerFacts) or evidence[ExportFacts]).only(name)
    program = whole.only(name) if (whole := evidence.get(ProgramFacts)) else None
    kernels = (x.op for x in program.instructions() if x.kernel or x.op in program.operators) if program else ()
    delegates = program.delegates if program else ()
    return MethodSummary(
        inputs=[port.model_copy(update={"dim_order": list(range(len(port.shape)))}) for port in ports.inputs],
        outputs=[port.model_copy(update={"dim_order": list(range(len(port.shape)))}) for port in ports.outputs],
        metrics=metrics.of_method(evidence, name),
        quality=list(_quality(evidence, name)),
        operators=Counter(kernels),
        delegates=[DelegateSummary.model_validate(x, from_attributes=True) for x in delegates],
        data=dict(_data(build, name)),
        preprocess=_preprocess(build, name),
    )


def _data(build: Build, method: str) -> Iterator[tuple[str, DataSummary]]:
    for role, kind in (("calibration", CalibrationFacts), ("evaluation", EvaluationFacts)):
        facts = build.evidence.get(kind)
        if facts and (getattr(build.spec.datasets[method], role) or (method, role) == (FORWARD, "calibration")):
            own = facts.further.get(method, facts)
            yield role, DataSummary(samples=own.count, **dict(own.reading))


def _preprocess(build: Build, method: str) -> Preprocess | None:
    """Records the preprocessing, so that `qpipe run` reads a picture as the build did."""
    own, given = build.evidence[ExportFacts].preprocess, build.spec.datasets[method]
    if not (stated := next((x.preprocess for x in (given.evaluation, given.calibration) if x and x.preprocess), None)):
        return own
    return (own or Preprocess()).model_copy(update=stated.model_dump(exclude_unset=True))


def _stages(build: Build) -> Iterator[Stage]:
    """Yields the stages whose main step has run. Reading the evaluation data alone does not count as verifying."""
    for main in (steps.export, steps.quantize, steps.lower, steps.serialize, steps.evaluate):
        if main in build.results:
            results = [result for step, result in build.results.items() if step.stage == main.stage]
            seconds = round(sum(result.seconds for result in results), 3)
            yield Stage(name=main.stage, cached=all(result.cached for result in results), seconds=seconds)


def applied_fixes(evidence: Evidence) -> Iterator[AppliedFix]:
    rewritten = evidence.get(QuantizeFacts), evidence.get(RangeFacts), evidence.get(LowerFacts)
    repairs = [repair for facts in rewritten if facts for repair in facts.repairs]
    if program := evidence.get(ProgramFacts):
        repairs += program.repairs
        repairs += [repair for delegate in program.delegates if delegate.stream for repair in delegate.stream.repairs]
    for name in dict.fromkeys(repair.fix for repair in repairs):
        own = [repair for repair in repairs if repair.fix == name]
        yield AppliedFix(
            name=name,
            kind=catalog()[name].kind if name in catalog() else "repair",
            nodes=list(dict.fromkeys(repair.node for repair in own)),
            origins=list(dict.fromkeys(repair.origin for repair in own if repair.origin)),
            notes=list(dict.fromkeys(repair.note for repair in own if repair.note)),
        )


def _quality(evidence: Evidence, method: str) -> Iterator[OutputQuality]:
    measured, run = evidence.get(MeasureFacts), evidence.get(RunFacts)
    ports = evidence[ExportFacts].outputs
    for index, output in ((at, measured.outputs[at]) for at in places(ports, method)) if measured else ():
        shipped = run.outputs[index] if run and run.outputs and not output.is_choice else None
        yield OutputQuality(
            name=ports[index].name,
            is_choice=output.is_choice,
            float_to_quantized_db=output.sqnr_db,
            quantized_to_shipped_db=shipped.quantized_sqnr_db if shipped else None,
            float_to_shipped_db=shipped.float_sqnr_db if shipped else None,
        )
