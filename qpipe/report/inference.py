"""What `qpipe run` does with a finished build."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from rich.text import Text

from qpipe import jobs
from qpipe.errors import UsageError
from qpipe.facts.numerics import InferenceFacts
from qpipe.pipeline import audit, project
from qpipe.pipeline.session import Session
from qpipe.report import terminal
from qpipe.report.model import REPORT, Report
from qpipe.spec.sections import DataSpec

_SHOWN = 10


@dataclass(frozen=True)
class Inference:
    facts: InferenceFacts
    outputs: dict[str, Any]
    saved: Path | None

    def document(self) -> dict[str, Any]:
        outputs = {name: np.where(np.isfinite(x), x, None).tolist() for name, x in self.outputs.items()}  # type: ignore[call-overload]
        return {"format": 1, "samples": self.facts.samples, "engines": self.facts.engines, "outputs": outputs}

    def render(self) -> Text:
        rows: list[tuple[object, ...]] = [("sample", "output", "argmax", "values")]
        for index in range(min(self.facts.samples, _SHOWN)):
            for name, array in self.outputs.items():
                values = array[index].ravel()
                shown = " ".join(f"{value:.4g}" for value in values[:12].tolist()) + " ..." * (values.size > 12)
                rows.append((index, name, values.argmax(), shown))
        rest = f"; saved to {self.saved}" if self.saved else "; --out saves them all" * (self.facts.samples > _SHOWN)
        footer = f"\n{terminal.plural(self.facts.samples, 'sample')}, run by {' and '.join(self.facts.engines)}{rest}"
        return terminal.table(rows, header=True).append(footer)


def infer(build: Path, data: Path, out: Path | None, raw: bool, session: Session) -> Inference:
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
    source, execution = DataSpec(path=project.absolute(data)), audit.execution(path, program, session)
    job = jobs.Infer(data=source, inputs=inputs, outputs=outputs, preprocess=preprocess, raw=raw, **execution)
    result = session.run(job, "run", keep=False).artifact
    try:
        if out:
            shutil.copyfile(result.folder / jobs.OUTPUTS, out)
    except OSError as error:
        raise UsageError(f"cannot write {out}: {error.strerror}") from None
    with np.load(result.folder / jobs.OUTPUTS) as arrays:
        return Inference(result.facts(InferenceFacts), dict(arrays), out)
