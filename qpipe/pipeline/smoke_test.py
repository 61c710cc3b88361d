"""Runs the small build with which `qpipe doctor` ends."""

from qpipe.errors import QpipeError
from qpipe.host.doctor import Diagnosis
from qpipe.pipeline import project
from qpipe.pipeline.builder import Build
from qpipe.pipeline.session import Session

_SPEC = """
qpipe: 1
model: {source: "torch.nn:Linear", args: {in_features: 8, out_features: 4}, inputs: [{shape: [1, 8]}]}
data: {calibration: random}
target: ethos-u55-128
"""


def run() -> Diagnosis:
    name = "a verified build"
    try:
        with Session(cache=False) as session:
            (spec := session.new_folder() / "doctor.yaml").write_text(_SPEC)
            verdict = Build(project.load(spec), session).verify()
    except QpipeError as error:
        return Diagnosis(name=name, status="failed", detail=error.message)
    detail = "a linear layer for ethos-u55-128" if verdict.passed else verdict.findings[0].message
    return Diagnosis(name=name, status="ok" if verdict.passed else "failed", detail=detail)
