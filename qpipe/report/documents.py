"""The documents that `--json` prints and report.json holds. Their keys are public: add to them, and never rename."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ValidationError

from qpipe.checks import Finding, Outcome
from qpipe.errors import UsageError
from qpipe.facts import Facts, Origin, Port
from qpipe.facts.model import Reading
from qpipe.facts.numerics import Stretch
from qpipe.facts.precision import PrecisionFacts, RecoveryFacts
from qpipe.facts.program import Estimate
from qpipe.facts.search import SearchFacts
from qpipe.spec.sections import Preprocess
from qpipe.text import decode

REPORT = "report.json"
REJECTED = "rejected"
"""The folder, within a build's, for what a failed build makes. The next one that passes removes it."""


class PteFile(Facts):
    path: str
    sha256: str
    bytes: int


class Stage(Facts):
    name: str
    cached: bool
    seconds: float


class AppliedFix(Facts):
    name: str
    kind: str = "repair"
    nodes: list[str]
    origins: list[Origin] = []
    notes: list[str] = []
    """What it costs or approximates."""


class OutputQuality(Facts):
    name: str
    float_to_quantized_db: float
    quantized_to_shipped_db: float | None = None
    float_to_shipped_db: float | None = None
    is_choice: bool = False
    """Whether it holds indices or a mask. Its one SQNR is then that of the scores that it is chosen from."""


class Note(Facts):
    """Something that a spec could save."""

    message: str
    yaml: str
    """What to add to it."""


class DataSummary(Reading):
    samples: int


class DelegateSummary(Facts):
    backend: str
    bytes: int
    scratch_bytes: int
    estimate: Estimate | None


class MethodSummary(Facts):
    """As the keys of the same names in a `Report`, which are `forward`'s."""

    inputs: list[Port]
    outputs: list[Port]
    metrics: dict[str, int | float | None]
    quality: list[OutputQuality]
    operators: dict[str, int]
    delegates: list[DelegateSummary]
    data: dict[str, DataSummary]
    preprocess: Preprocess | None


class Judged(Facts):
    format: Literal[1] = 1
    status: Literal["passed", "failed"]
    checks: list[Outcome]
    findings: list[Finding]
    requires: dict[str, str] = {}
    """The least version of each library that the firmware needs. Older reports lack ExecuTorch's."""

    @property
    def passed(self) -> bool:
        return self.status == "passed"


class Audit(Judged):
    """The result of `qpipe check`."""

    pte: PteFile
    target: str


class Report(Judged):
    """The result of `qpipe build`."""

    name: str
    target: str
    pte: PteFile | None
    """None if the build stopped before there was one."""
    stages: list[Stage]
    fixes: list[AppliedFix]
    notes: list[Note] = []
    search: SearchFacts | None = None
    """If the spec has a goal."""
    precision: PrecisionFacts | None = None
    """If its scheme is `auto`."""
    recovery: RecoveryFacts | None = None
    reference: Literal["float", "quantized"] = "float"
    """What the program is compared with: the float model, or a .pt2 that came quantized."""
    metrics: dict[str, int | float | None]
    provenance: dict[str, str] = {}
    """For each metric, what produced it."""
    data: dict[str, DataSummary] = {}
    """What was read, for `calibration` and for `evaluation`."""
    inputs: list[Port] = []
    outputs: list[Port] = []
    quality: list[OutputQuality] = []
    error_growth: list[Stretch] = []
    """For a model with state."""
    operators: dict[str, int] = {}
    """The kernels outside any delegate, and how often each is called."""
    delegates: list[DelegateSummary] = []
    preprocess: Preprocess | None = None
    methods: dict[str, MethodSummary] = {}
    """Each one, if there are others than `forward`. Above, only sizes and RAM are the whole program's."""
    folder: str = ""
    files: list[str] = []
    """Within `folder`."""
    spec: dict[str, Any] = {}
    versions: dict[str, str] = {}

    @classmethod
    def find(cls, path: Path) -> tuple[Self, Path]:
        """From a build's folder, its report.json or its .pte. Gives the folder too, since builds get moved."""
        file = path / REPORT if path.is_dir() else path if path.suffix == ".json" else path.with_name(REPORT)
        try:
            return cls.model_validate_json(decode(file.read_bytes(), str(file))), file.parent
        except OSError:
            raise UsageError(
                f"{path} is not a finished build: there is no {file}", hint="run `qpipe build` first"
            ) from None
        except ValidationError as error:
            problem = error.errors()[0]
            newer = "it comes from a newer qpipe" if problem["loc"] == ("format",) else None
            raise UsageError(f"{file} is not a qpipe report: {problem['msg']}", hint=newer) from None
