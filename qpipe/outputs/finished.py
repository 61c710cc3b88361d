"""Run a finished build from its output folder."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np

from qpipe import jobs
from qpipe.errors import UsageError
from qpipe.facts.numerics import InferenceFacts
from qpipe.pipeline import audit, project
from qpipe.pipeline.session import Session
from qpipe.report.documents import REPORT, Report
from qpipe.report.views.inference import Inference
from qpipe.spec.sections import DataSpec


def infer(build: Path, data: Path, out: Path | None, raw: bool, session: Session, **table: Any) -> Inference:
    """`table` may have the `columns` and the `header` of the data."""
    if build.suffix in (".yaml", ".yml"):
        build = Path("build", project.load(build).spec.name)
    if not data.exists():
        raise UsageError(f"{data} does not exist")
    if out and out.exists():
        raise UsageError(f"{out} exists already", hint="move it away, or choose another --out")
    report = None if build.suffix == ".pte" and not build.with_name(REPORT).exists() else Report.find(build)
    path = project.absolute(build if build.suffix == ".pte" or not report else report[1] / f"{report[0].name}.pte")
    program = audit.read(path, session)
    if report and report[0].pte and report[0].pte.sha256 == program.sha256:
        inputs, outputs, preprocess = report[0].inputs, report[0].outputs, report[0].preprocess
    else:
        inputs, outputs, preprocess = program.ports(program.main, "input"), program.ports(program.main, "output"), None
    source, execution = DataSpec(path=project.absolute(data), **table), audit.execution(path, program, session)
    job = jobs.Infer(
        data=source,
        inputs=inputs,
        outputs=outputs,
        preprocess=preprocess,
        raw=raw,
        has_state=bool(program.main.state),
        **execution,
    )
    result = session.run(job, "run", keep=False).artifact
    try:
        if out:
            shutil.copyfile(result.folder / jobs.OUTPUTS, out)
    except OSError as error:
        raise UsageError(f"cannot write {out}: {error.strerror}") from None
    with np.load(result.folder / jobs.OUTPUTS) as arrays:
        return Inference(result.facts(InferenceFacts), dict(arrays), out)
