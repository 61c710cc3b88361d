"""Defines what the driver asks of the worker.

A job is all that the worker gets, and all of it goes into the cache key, so a step cannot read an unkeyed setting.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, InstanceOf

from qpipe.c_api.names import Naming
from qpipe.facts import Facts, Lines
from qpipe.facts.model import Reading
from qpipe.facts.signature import ProgramSignature
from qpipe.spec.fields import Reference
from qpipe.spec.inputs import InputSpec
from qpipe.spec.interface_section import InterfaceSpec
from qpipe.spec.quantizer_section import QuantizerSpec, Rule
from qpipe.spec.sections import DataSpec, FirmwareSpec, ModelSpec, Preprocess
from qpipe.spec.target_section import Optimise
from qpipe.targets import Capabilities
from qpipe.targets.base import CompilerSettings, NpuSetting

F = TypeVar("F", bound=Facts)

FACTS = "facts.json"
LOG = "log.txt"
READS = "reads.json"
IMPORTED = "imported"
LINES = "lines.json"
"""This file says where each call of the exported graph is in the user's code. It is no part of the step's result."""
GRAPH = "graph.pt2"
PROGRAM = "program.pte"
SOURCES = "sources"
HOST_LIBRARY = "host.so"
DELEGATES = "delegates"
ETRECORD = "etrecord.bin"
BUNDLE = "program.bpte"
CALLS = "calls.bin"
DUMPS = "dumps"
OUTPUTS = "outputs.npz"

REMOTE_VARIABLE = "QPIPE_REMOTE_CACHE"
"""It may hold credentials, so the worker does not get it."""
EARLY, LATE = b"e", b"l"
"""These tell the server whether a job may start before the backends are loaded."""
FIXED_VARIABLES = {
    # Calibration's sums depend on the number of threads, and a fork of a multi-threaded parent hangs.
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
}
"""The worker's environment has these values, whatever the driver's has."""


@dataclass(frozen=True)
class Artifact:
    """Stands for the files that a step wrote. A key holds their identity, never their place."""

    folder: Path
    identity: str

    def facts(self, kind: type[F], lines: Lines | None = None) -> F:
        """Reads the step's facts. With `lines`, their origins get their files and lines."""
        return kind.model_validate_json((self.folder / FACTS).read_bytes(), context=lines)


Input = InstanceOf[Artifact]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Profile(Settings):
    """Holds as much of a target as decides the graph. Targets that share a profile share the work."""

    family: str
    backend: str
    tosa: str | None = None
    isa: str | None = None
    words: tuple[str, ...] = ()
    """The family adds these traits."""
    capabilities: Capabilities = Capabilities()
    cpu: "Profile | None" = None
    """In a standalone program, this backend takes what the NPU's leaves."""

    @property
    def traits(self) -> frozenset[str]:
        """Gives the words by which a fix can name this target."""
        return frozenset(
            {self.family, *self.words, *(self.tosa or "").lower().split("+")[1:], *filter(None, [self.isa])}
        )


class Selection(Settings):
    """Lists the fixes that a job runs, in order."""

    references: list[Reference] = []
    options: dict[str, dict[str, Any]] = {}


class Job(Settings):
    processes: ClassVar[int] = 1
    """It can keep so many cores busy."""
    needs_backends: ClassVar[bool] = True

    @classmethod
    def kind(cls) -> str:
        return cls.__name__.lower()

    @classmethod
    def function(cls) -> str:
        """Names the function that the worker calls with the job and a folder, and that returns the facts."""
        return f"qpipe.worker.steps.{cls.kind()}:run"


@dataclass(frozen=True)
class Order:
    """Carries a job, with the settings that do not decide its result."""

    job: Job
    out: Path
    cores: int
    environment: dict[str, str]


class Entry(Settings):
    """Describes a method besides `forward`."""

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
    chooses_weights: bool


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
    """If an ETRecord is wanted, this is the file of the export's source lines."""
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


class QuickSerialize(Serialize):
    """Gives the figures of a program that will not ship, so its streams are not checked."""

    processes = 1

    @classmethod
    def function(cls) -> str:
        return Serialize.function()


class CompileStreams(Serialize):
    """Without `probe`, it gives streams that will not ship, and does not check them."""


class Generate(Job):
    processes = 2
    lower: Input
    streams: Input | None
    npu: NpuSetting | None
    samples: Input
    feeds: Input | None
    profile: Profile
    naming: Naming
    target: str
    core: str
    isa: str
    firmware: FirmwareSpec
    c_compiler: str | None
    compiler_version: str | None
    qemu: str | None
    """This is its version, if the instruction set needs it and it is installed."""
    optimise: Optimise
    most_ram: int | None
    most_total_ram: int | None


class Emulate(Job):
    program: Input
    lower: Input
    samples: Input
    profile: Profile


class Execution(Job):
    """Every job that runs a built program has these fields."""

    program: Input
    lower: Input
    samples: Input
    shim: Input | None
    native: bool


class Evaluate(Execution):
    processes = 8
    export: Input
    baseline: Input
    measure: Input
    metric: Reference | None


class Confirm(Execution):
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


class Validate(Job):
    program: Input
    lower: Input
    samples: Input
    baseline: Input
    measure: Input
    evaluate: Input
    self_test: Input
    metric: Reference | None
    port: str
    baud: int
    timeout: float | None
    count: int


class Bundle(Execution):
    pass


class Feeds(Job):
    lower: Input
    samples: Input


class SelfTest(Execution):
    measure: Input


class Experimenting(Preparing):
    """Every job that tries the layers of the calibrated graph one by one has these fields."""

    ranges: Input | None
    recovery: Input | None
    samples: Input


class Sensitivity(Experimenting):
    quantize: Input


class Diagnose(Experimenting):
    baseline: Input
    measure: Input


class Scratch(Job):
    program: Input
    lower: Input


class Trace(Execution):
    sensitivity: Input
    quantize: Input
    diverges: bool
    clock: float | None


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


class PteProgram(Settings):
    pte: Path
    graphs: Path | None
    shim: Input | None
    native: bool


class SourceProgram(Settings):
    files: list[Path]
    symbol: str
    signature: ProgramSignature
    """It has all methods, on which the names of functions depend."""
    delegates: list[str] = []


class Infer(Job):
    processes = 8
    program: PteProgram | SourceProgram
    data: DataSpec | None
    as_built: list[DataSpec] = []
    """These are the same data with each of the build's settings. The first that fits it is used in its place."""
    readings: list[Reading] = []
    """The build took these from its own data, and was verified on the last."""
    codes: bool | None = None
    """Data of an input's own integer type holds its codes, if the user has said so."""
    signature: ProgramSignature
    """It has only the one method to run."""
    preprocess: Preprocess | None
    raw: bool
    has_state: bool
