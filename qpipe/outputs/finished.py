"""Runs a finished build from its output folder."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from qpipe import jobs
from qpipe.errors import UsageError
from qpipe.facts import FORWARD
from qpipe.facts.model import Reading
from qpipe.facts.numerics import InferenceFacts
from qpipe.facts.signature import ProgramSignature, choose_method
from qpipe.outputs import as_built
from qpipe.pipeline import audit, project
from qpipe.pipeline.session import Session
from qpipe.report import builds
from qpipe.report.documents import REPORT, MethodSummary, Report, SourceFiles
from qpipe.report.views.inference import Inference
from qpipe.spec.sections import DataSpec
from qpipe.text import display


def infer(
    build: Path,
    data: Path | None,
    out: Path | None,
    raw: bool,
    session: Session,
    method: str | None = None,
    *,
    columns: Sequence[str] = (),
    header: bool | None = None,
    codes: bool | None = None,
) -> Inference:
    """Runs a build on `data`. `columns`, `header` and `codes` override how the build read its own data."""
    if build.suffix in (".yaml", ".yml"):
        build = Path("build", project.load(build).spec.name)
    if data and not data.exists():
        raise UsageError(f"{data} does not exist")
    if out and out.exists():
        raise UsageError(f"{out} exists already", hint="move it away, or choose another --out")
    path, report = _find(build)
    if report and report.sources and path.is_dir():
        whole, name = _signature(report), choose_method(method, list(report.methods) or [FORWARD])
        signature, sha256, has_state = whole.only(name), report.sha256, report.sources.has_state
        runnable: jobs.PteProgram | jobs.SourceProgram = _sources(path, report.sources, report, whole)
    else:
        program = audit.read(path, session)
        name, sha256 = program.choose(method), program.sha256
        signature, has_state = program.signature(name), bool(program.only(name).main.state)
        runnable = jobs.PteProgram(**audit.execution(path, program, session))
    given = DataSpec(path=project.absolute(data), columns=list(columns), header=header) if data else None
    preprocess, ways, readings = None, list[DataSpec](), list[Reading]()
    if report and report.sha256 == sha256:
        described = report.methods.get(name, report)
        signature = ProgramSignature(methods=[name], inputs=described.inputs, outputs=described.outputs)
        preprocess, readings = described.preprocess, list(described.data.values())
        if given:
            given, ways = as_built.settings(report, name, given)
        if rejected := builds.later_failure(path):
            session.progress.say(f"warning: this is the last build that passed; a later one is in {display(rejected)}")
    elif report:
        session.progress.say(f"warning: {REPORT} describes another program, so only {path.name} says how to read data")
    if not signature.outputs:
        raise UsageError(f"{name} gives no output to show", hint="each run starts from the initial state anyway")
    if bool(data) != bool(signature.inputs):
        message = f"{name} takes no input" if data else "there is no input to run it on"
        raise UsageError(message, hint=None if data else "qpipe run BUILD INPUT")
    job = jobs.Infer(
        data=given,
        as_built=ways,
        readings=readings,
        codes=codes,
        signature=signature,
        preprocess=preprocess,
        raw=raw,
        has_state=has_state or bool(signature.feeds),
        program=runnable,
    )
    result = session.run(job, "run", keep=False).artifact
    try:
        if out:
            shutil.copyfile(result.folder / jobs.OUTPUTS, out)
    except OSError as error:
        raise UsageError(f"cannot write {out}: {error.strerror}") from None
    with np.load(result.folder / jobs.OUTPUTS) as arrays:
        facts = result.facts(InferenceFacts)
        outputs = {
            x.name: arrays[x.name] if x.name in arrays else [arrays[f"{x.name}/{at}"] for at in range(facts.samples)]
            for x in signature.outputs
        }
    return Inference(facts, outputs, out)


def _find(build: Path) -> tuple[Path, Report | None]:
    if build.suffix == ".pte" and not build.is_dir():
        return project.absolute(build), Report.find(build)[0] if build.with_name(REPORT).exists() else None
    report, folder = Report.find(build)
    return project.absolute(folder if report.sources else folder / f"{report.name}.pte"), report


def _signature(report: Report) -> ProgramSignature:
    methods: dict[str, Report | MethodSummary] = dict(report.methods) or {FORWARD: report}
    inputs, outputs = ([x for own in methods.values() for x in getattr(own, side)] for side in ("inputs", "outputs"))
    return ProgramSignature(methods=list(methods), inputs=inputs, outputs=outputs)


def _sources(folder: Path, sources: SourceFiles, report: Report, signature: ProgramSignature) -> jobs.SourceProgram:
    """Only the report says what the inputs and outputs of C are, so the files have to be the ones that it describes."""
    files = [folder / name for name in sources.files]
    if wrong := builds.changed_source(report, folder) or next((x for x in files if not x.is_file()), None):
        raise UsageError(f"{wrong} has been changed or removed since the build", hint="build it again")
    delegates = [x.backend for x in (*report.delegates, *(y for own in report.methods.values() for y in own.delegates))]
    return jobs.SourceProgram(files=files, symbol=sources.symbol, signature=signature, delegates=delegates)
