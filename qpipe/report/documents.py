"""Defines the documents that `--json` prints and report.json holds. Their keys are public: add, and never rename."""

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
"""A failed build writes to this subfolder. The next build that passes removes it."""


class PteFile(Facts):
    path: str
    sha256: str
    bytes: int


class SourceFiles(Facts):
    """Describes a standalone program."""

    sha256: str
    """This digest of its C is the same whichever compiler measured it."""
    symbol: str
    """The names of its functions begin with this."""
    files: dict[str, str]
    """These are the digests of the files that compute, by their names."""
    has_state: bool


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
    """These say what the fix costs or approximates."""


class OutputQuality(Facts):
    name: str
    float_to_quantized_db: float
    quantized_to_shipped_db: float | None = None
    float_to_shipped_db: float | None = None
    is_choice: bool = False
    """A choice holds indices or a mask. Its one SQNR is that of the scores that it is chosen from."""


class Note(Facts):
    """Points out a cost that the spec could avoid, with the YAML to add to it."""

    message: str
    yaml: str


class DataSummary(Reading):
    samples: int


class DelegateSummary(Facts):
    backend: str
    bytes: int
    scratch_bytes: int
    estimate: Estimate | None


class MethodSummary(Facts):
    """Describes one method, with the keys that a `Report` has for `forward`."""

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
    """This has the oldest version of each library that the firmware may use."""

    @property
    def passed(self) -> bool:
        return self.status == "passed"


class Audit(Judged):
    """Holds the result of `qpipe check`."""

    pte: PteFile
    target: str


class Report(Judged):
    """Holds the result of `qpipe build`."""

    name: str
    target: str
    pte: PteFile | None
    """This is None for a standalone program, and if the build stopped before there was a program."""
    sources: SourceFiles | None = None
    stages: list[Stage]
    fixes: list[AppliedFix]
    notes: list[Note] = []
    search: SearchFacts | None = None
    precision: PrecisionFacts | None = None
    recovery: RecoveryFacts | None = None
    reference: Literal["float", "quantized"] = "float"
    """The program is compared with the float model, or with a .pt2 that was already quantized."""
    metrics: dict[str, int | float | None]
    provenance: dict[str, str] = {}
    data: dict[str, DataSummary] = {}
    """The keys are `calibration` and `evaluation`."""
    inputs: list[Port] = []
    outputs: list[Port] = []
    quality: list[OutputQuality] = []
    error_growth: list[Stretch] = []
    operators: dict[str, int] = {}
    """This counts the calls of each kernel outside any delegate."""
    delegates: list[DelegateSummary] = []
    preprocess: Preprocess | None = None
    methods: dict[str, MethodSummary] = {}
    """This is empty if there is only `forward`. The keys above describe `forward`, except for sizes and RAM."""
    folder: str = ""
    files: list[str] = []
    """These paths are relative to `folder`."""
    spec: dict[str, Any] = {}
    versions: dict[str, str] = {}

    @property
    def sha256(self) -> str | None:
        """Gives the program's digest, if there is a program."""
        program = self.pte or self.sources
        return program.sha256 if program else None

    @classmethod
    def find(cls, path: Path) -> tuple[Self, Path]:
        """Reads the report of a folder, a report.json or a .pte. Returns the folder too, since builds get moved."""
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
