"""Facts from real builds, kept in facts/ so that a check is tested without one.

`python -m tests.checks.stored NAME...` records them again, and `make test ARGS=--snapshot-update` their findings.
"""

import json
import sys
import tempfile
from pathlib import Path

import yaml

from qpipe.checks import Evidence, judge
from qpipe.facts import firmware, model, numerics, program
from qpipe.pipeline import project
from qpipe.pipeline.builder import Build
from qpipe.pipeline.session import Session
from qpipe.report.views import terminal
from tests.support import zoo_spec

FOLDER = Path(__file__).with_name("facts")
M55, U55 = "cortex-m55", "ethos-u55-128"
KINDS = (
    *(model.ExportFacts, model.CalibrationFacts, model.EvaluationFacts, model.QuantizeFacts, model.LowerFacts),
    *(numerics.BaselineFacts, numerics.MeasureFacts, numerics.RunFacts, numerics.ConfirmFacts, program.ProgramFacts),
    firmware.EmulationFacts,
)
HEALTHY = {
    "npu": ("cases:plain_cnn", U55),
    "kernels": ("faults:every_kernel", M55),
    "standalone": ("cases:running_state", {"name": "cortex-m4", "runtime": "standalone"}),
    "state": ("cases:running_state", M55),
}
FAULTY = {
    "python_state": ("faults:python_state", M55),
    "float_narrow": ("cases:narrow_input", U55),
    "split_delegate": ("cases:functional_relu6", U55),
    "nothing_delegated": ("cases:same_padding", U55),
    "lost_relu": ("cases:conv_relu_cat", U55),
    "convolution_on_codes": ("cases:conv_relu_cat", M55),
    "relu_on_codes": ("cases:relu_after_view", M55),
    "faintly_lost_relu": ("spellings:slightly_negative", U55),
    "does_not_run": ("cases:linear_relu_cat", M55),
    "codes_declared_float": ("cases:roll_output", "tosa-1.0+int+fp"),
    "strided_row": ("cases:strided_row_conv", M55),
    "frozen_state": ("cases:running_state", M55),
    "unset_state": ("cases:running_state", "xnnpack"),
    "shared_scale": ("cases:boxes_and_scores", U55),
    "fixed_scale": ("cases:softmax_cat", M55),
    "no_kernel": ("faults:no_kernel", M55),
    "wrong_stream": ("miscompiled:skip_connection", U55),
}
"""These are built with `fixes: none`."""


def load_project(name, **keys):
    spec = zoo_spec(*(HEALTHY | FAULTY)[name]) | {"fixes": "none" if name in FAULTY else "auto"} | keys
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "spec.yaml")).write_text(yaml.safe_dump(spec))
        return project.load(file)


class Stored:
    """One build's facts, under a spec that may have other keys."""

    def __init__(self, name, **keys):
        self.project = load_project(name, **keys)
        self.evidence = Evidence(self.project.spec.target, self.project.spec)
        documents = json.loads((FOLDER / f"{name}.json").read_text())
        for kind in KINDS:
            if kind.__name__ in documents:
                self.evidence.add(kind.model_validate(documents[kind.__name__]))

    def change(self, kind, **fields):
        self.evidence.add(self.evidence[kind].model_copy(update=fields))
        return self

    def change_main(self, **fields):
        return self.change(program.ProgramFacts, methods=[self.main.model_copy(update=fields)])

    @property
    def main(self):
        return self.evidence[program.ProgramFacts].main

    def verdict(self, strict=False):
        return judge(self.project.checks, self.evidence, strict)

    def text(self, check=None):
        """The findings, as the terminal shows them."""
        findings = [x for x in self.verdict().findings if check in (None, x.check)]
        return "\n".join(terminal.finding(finding).plain for finding in findings)


def record(name, session):
    (build := Build(load_project(name), session)).verify()
    found = filter(None, map(build.evidence.get, KINDS))
    lines = (f'"{type(facts).__name__}": {facts.model_dump_json(exclude_defaults=True)}' for facts in found)
    (FOLDER / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    with Session() as shared:
        for wanted in sys.argv[1:] or HEALTHY | FAULTY:
            record(wanted, shared)
