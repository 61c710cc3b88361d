"""Run a finished build from its output folder."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np

from qpipe import jobs
from qpipe.errors import UsageError
from qpipe.facts.numerics import InferenceFacts
from qpipe.facts.signature import Signature
from qpipe.pipeline import audit, project
from qpipe.pipeline.session import Session
from qpipe.report.documents import REPORT, Report
from qpipe.report.views.inference import Inference
from qpipe.spec.sections import DataSpec


def infer(
    build: Path,
    data: Path | None,
    out: Path | None,
    raw: bool,
    session: Session,
    method: str | None = None,
    **table: Any,
) -> Inference:
    """`table` may have the `columns` and the `header` of the data."""
    if build.suffix in (".yaml", ".yml"):
        build = Path("build", project.load(build).spec.name)
    if data and not data.exists():
        raise UsageError(f"{data} does not exist")
    if out and out.exists():
        raise UsageError(f"{out} exists already", hint="move it away, or choose another --out")
    report = None if build.suffix == ".pte" and not build.with_name(REPORT).exists() else Report.find(build)
    path = project.absolute(build if build.suffix == ".pte" or not report else report[1] / f"{report[0].name}.pte")
    program = audit.read(path, session)
    name = program.choose(method)
    signature, preprocess = program.signature(name), None
    if report and report[0].pte and report[0].pte.sha256 == program.sha256:
        described = report[0].methods.get(name, report[0])
        signature = Signature(methods=[name], inputs=described.inputs, outputs=described.outputs)
        preprocess = described.preprocess
        table["sample_rate"] = next((x.sample_rate for x in described.data.values() if x.sample_rate), None)
    if not signature.outputs:
        raise UsageError(f"{name} gives no output to show", hint="each run starts from the initial state anyway")
    if bool(data) != bool(signature.inputs):
        message = f"{name} takes no input" if data else "there is no input to run it on"
        raise UsageError(message, hint=None if data else "qpipe run BUILD INPUT")
    job = jobs.Infer(
        data=DataSpec(path=project.absolute(data), **table) if data else None,
        signature=signature,
        preprocess=preprocess,
        raw=raw,
        has_state=bool(program.only(name).main.state or signature.feeds),
        **audit.execution(path, program, session),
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
