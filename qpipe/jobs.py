"""What the driver asks of the worker.

A job is all that the worker gets, and all of it goes into the cache key, so a step cannot read an unkeyed setting.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, InstanceOf

from qpipe.facts import Facts, Lines
from qpipe.facts.model import Reading
from qpipe.facts.signature import ProgramSignature
from qpipe.spec.fields import Reference
from qpipe.spec.inputs import InputSpec
from qpipe.spec.interface_section import InterfaceSpec
from qpipe.spec.quantizer_section import QuantizerSpec, Rule
from qpipe.spec.sections import DataSpec, ModelSpec, Preprocess
from qpipe.targets import Capabilities
from qpipe.targets.base import CompilerSettings

F = TypeVar("F", bound=Facts)

FACTS = "facts.json"
LOG = "log.txt"
READS = "reads.json"
LINES = "lines.json"
"""Where in the user's code each call of the exported graph is. It is no part of what the step gave."""
GRAPH = "graph.pt2"
PROGRAM = "program.pte"
DELEGATES = "delegates"
ETRECORD = "etrecord.bin"
BUNDLE = "program.bpte"
CALLS = "calls.bin"
DUMPS = "dumps"
OUTPUTS = "outputs.npz"

REMOTE_VARIABLE = "QPIPE_REMOTE_CACHE"
"""It may hold credentials, so the worker does not get it."""
EARLY, LATE = b"e", b"l"
"""How the server is told of a job: by whether it may start before the backends are loaded."""
FIXED_VARIABLES = {
    # Calibration's sums depend on the number of threads, and a fork of a multi-threaded parent hangs.
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
}
"""What the worker's environment has, whatever the driver's has."""


@dataclass(frozen=True)
class Artifact:
    """The files that a step wrote. A key holds their identity, never their place."""

    folder: Path
    identity: str

    def facts(self, kind: type[F], lines: Lines | None = None) -> F:
        """With `lines`, its origins have their files and lines."""
        return kind.model_validate_json((self.folder / FACTS).read_bytes(), context=lines)


Input = InstanceOf[Artifact]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Profile(Settings):
    """As much of a target as decides the graph. Targets that share a profile share the work."""

    family: str
    backend: str
    tosa: str | None = None
    isa: str | None = None
    words: tuple[str, ...] = ()
    """The traits that the family adds."""
    capabilities: Capabilities = Capabilities()

    @property
    def traits(self) -> frozenset[str]:
        """The words by which a fix can name this target."""
        return frozenset(
            {self.family, *self.words, *(self.tosa or "").lower().split("+")[1:], *filter(None, [self.isa])}
        )


class Selection(Settings):
    """The fixes that a job runs, in order."""

    references: list[Reference] = []
    options: dict[str, dict[str, Any]] = {}
    """By the name of the fix."""


class Job(Settings):
    processes: ClassVar[int] = 1
    """How many cores it can keep busy."""
    needs_backends: ClassVar[bool] = True

    @classmethod
    def kind(cls) -> str:
        return cls.__name__.lower()

    @classmethod
    def function(cls) -> str:
        """What the worker calls with the job and a folder, for the facts."""
        return f"qpipe.worker.steps.{cls.kind()}:run"


@dataclass(frozen=True)
class Order:
    """A job, with what does not decide its result."""

    job: Job
    out: Path
    cores: int
    environment: dict[str, str]


class Entry(Settings):
    """A method besides `forward`."""

    name: str
    inputs: list[InputSpec]


class Export(Job):
    needs_backends = False
    model: ModelSpec
    methods: list[Entry] = []
    feeds: dict[str, str] = {}
    seed: int


class Samples(Job):
    needs_backends = False
    role: str
    data: DataSpec
    methods: dict[str, DataSpec] = {}
    export: Input
    seed: int
    interface: InterfaceSpec


class Preparing(Job):
    """Every job of the quantize stage that works on the graph has these fields."""

    export: Input
    calibration: Input
    profile: Profile
    quantizer: QuantizerSpec | None
    interface: InterfaceSpec
    keep_on_cpu: list[Rule]


class Calibrate(Preparing):
    fixes: Selection
    dump: bool


class Recover(Preparing):
    processes = 2
    ranges: Input
    mode: Literal["auto", "on", "off"]
    """With `off`, it only measures."""


class Rank(Preparing):
    ranges: Input
    recovers: bool


class Quantize(Preparing):
    ranges: Input | None
    recovery: Input | None
    fixes: Selection
    dump: bool


class Baseline(Job):
    export: Input
    calibration: Input
    evaluation: Input | None
    metric: Reference | None


class Measure(Job):
    baseline: Input
    export: Input
    quantize: Input
    samples: Input
    held_out: bool
    metric: Reference | None


class Lower(Job):
    export: Input
    quantize: Input
    profile: Profile
    io: str
    interface: InterfaceSpec
    keep_on_cpu: list[Rule]
    fixes: Selection
    etrecord: Path | None
    """If one is wanted: the export's lines, which it holds."""
    constant_methods: bool
    dump: bool


class Probe(Job):
    processes = 2
    lower: Input
    samples: Input | None
    shim: Input | None


class Serialize(Job):
    processes = 2
    lower: Input
    profile: Profile
    compiler: CompilerSettings | None
    probe: Input | None
    fixes: Selection
    overlay: bool


class Sketch(Serialize):
    """For the figures of a program that will not ship, so its streams are not checked."""

    processes = 1

    @classmethod
    def function(cls) -> str:
        return Serialize.function()


class Execution(Job):
    """A job that runs a built program."""

    program: Input
    lower: Input
    shim: Input | None
    native: bool


class Evaluate(Execution):
    processes = 8
    export: Input
    samples: Input
    baseline: Input
    measure: Input
    metric: Reference | None


class Confirm(Execution):
    samples: Input
    evaluate: Input


class Runner(Job):
    program: Input
    lower: Input
    samples: Input
    baseline: Input
    measure: Input
    metric: Reference | None
    command: list[str]
    folder: str
    timeout: float
    count: int


class Bundle(Execution):
    samples: Input


class Feeds(Job):
    program: Input
    lower: Input
    samples: Input


class SelfTest(Execution):
    samples: Input
    measure: Input


class Sensitivity(Job):
    export: Input
    quantize: Input
    samples: Input


class Trace(Execution):
    sensitivity: Input
    quantize: Input
    samples: Input
    diverges: bool


class Read(Job):
    pte: Path


class Streams(Job):
    processes = 2
    pte: Path
    graphs: Path | None


class Expect(Job):
    processes = 8
    pte: Path
    graphs: Path | None
    data: Path
    method: str
    shim: Input | None
    native: bool


class Infer(Job):
    processes = 8
    pte: Path
    graphs: Path | None
    data: DataSpec | None
    as_built: list[DataSpec] = []
    """The same data with the settings of the build's. The first that fits it is used in its place."""
    readings: list[Reading] = []
    """What the build took from its own data. The last is what it was verified on."""
    codes: bool | None = None
    """Whether data of an input's own integer type holds its codes, if the user has said."""
    signature: ProgramSignature
    """Of the one method to run."""
    preprocess: Preprocess | None
    raw: bool
    has_state: bool
    shim: Input | None
    native: bool
