"""Holds facts about the model, its data, and its quantized and lowered graphs."""

from collections.abc import Iterable
from typing import Any

from qpipe.facts import Decline, Facts, Origin, Port, Repair
from qpipe.facts.program import Instruction
from qpipe.facts.signature import ProgramSignature
from qpipe.spec.sections import Preprocess


class Drawn(Facts):
    """These weights still have the random values that they were made with, though that seems not to be meant."""

    names: list[str]
    checkpoint: str | None = None
    """This file in the project holds other values for them."""


class Codes(Facts):
    """Says how a quantized file encodes a tensor."""

    dtype: str
    scale: float
    zero_point: int


class FilePorts(Facts):
    """Has the file's names for the graph's inputs and outputs, each with its encoding if it is quantized."""

    inputs: dict[str, Codes | None]
    outputs: list[tuple[str, Codes | None]]
    fixed: dict[str, Any] = {}
    """The spec gives these inputs their values."""
    steps: list[float | None] = []
    """An output that the file rounds has its scale here, also if the file then makes it float."""


class FileRuntime(Facts):
    """Compares an imported graph with the runtime of its file's format."""

    name: str
    suffix: str
    ports: FilePorts
    is_hybrid: bool = False
    """The file has integer weights and float activations, which that runtime rounds in each layer."""
    rounds_twice: bool = False
    """That runtime rounds a sum's product with its multiplier before it shifts it, and again after."""
    refusal: str | None = None
    sqnr_db: list[float] = []
    """A quantized graph only simulates integers, so it has none, and its program is compared instead."""


class DetectionTable(Facts):
    """Lists the outputs that together have a row for each detection. The first has the boxes."""

    outputs: list[int]
    count: int | None
    """This output says how many of the rows are detections. Without one, all are but those of zeros."""

    @property
    def places(self) -> list[int]:
        return self.outputs if self.count is None else [*self.outputs, self.count]


class ExportFacts(ProgramSignature):
    sqnr_db: list[float]
    """Each output of the exported graph is compared with the module's, over several calls."""
    state: list[str]
    """One call writes these buffers, and the next reads them."""
    modules: dict[str, str]
    """This maps each module's name to its class."""
    quantized: bool
    """The source was quantized already."""
    example_peaks: list[float] | None
    """Each example input has this largest magnitude, if the source gave any."""
    preprocess: Preprocess | None
    writers: dict[str, list[str]] = {}
    """In a model with several methods, these methods write each buffer of `state`."""
    untied: dict[str, str] = {}
    """These outputs look like the next value of an input, and feed none. Both go by their labels."""

    buffers_db: dict[str, float] = {}
    """This is the SQNR of each buffer that the graph and the module leave with different values."""
    python_state: list[str] = []
    """Calls change these Python variables, and later calls depend on them."""
    drawn: Drawn | None = None
    detections: list[DetectionTable] = []
    runtime: FileRuntime | None = None

    @property
    def follows_runtime(self) -> bool:
        """Tells whether the reference outputs are the codes that a file's own runtime gives."""
        return bool(self.quantized and self.runtime and not self.runtime.refusal)

    @property
    def rounds_twice(self) -> bool:
        return bool(self.quantized and self.runtime and self.runtime.rounds_twice)

    @property
    def has_state(self) -> bool:
        return bool(self.state or self.feeds)


class Spread(Facts):
    """Summarizes the values of one input, over all samples."""

    name: str
    low: float
    high: float
    std: float
    first_not_finite: int | None
    varies: bool
    whole_numbers: bool
    stored_dtype: str


class Span(Facts):
    """Holds the type in which the samples of one input were stored, and their least and greatest finite value."""

    dtype: str
    low: float
    high: float
    start: float | None = 0
    """All elements of the first sample have this value, at which a fed input starts. It is None if they differ."""


class Reading(Facts):
    """Says what was taken from the user's files."""

    kind: str | None = None
    """This is `arrays`, `tables`, `pictures`, `sounds`, `source` or `random`."""
    spans: list[Span] = []
    """There is one for each input."""
    columns: list[str] = []
    """These CSV columns or arrays were read, in this order."""
    labels: str | None = None
    classes: list[str] = []
    """Folders or a file of labels give the classes these names."""
    skipped: int = 0
    """So many files in a folder are of other kinds."""
    sequences: int = 0
    """The samples are divided into so many sequences, if they are divided."""
    sample_rate: int | None = None
    """WAV files have this rate, in Hz."""


class SampleFacts(Facts):
    count: int
    inputs: list[Spread]
    distinct: int | None = None
    """So many samples differ from each other, if only a few do."""
    labelled: bool
    random: bool
    reading: Reading = Reading()
    further: dict[str, "SampleFacts"] = {}
    """Each further method with data has its own facts. `inputs` covers those methods too."""


class CalibrationFacts(SampleFacts):
    pass


class EvaluationFacts(SampleFacts):
    pass


class Drift(Facts):
    """Compares the float graph after a fix with the graph before it."""

    fix: str
    exact: bool
    sqnr_db: float


class PassFacts(Facts):
    """Says what the passes of the quantize stage did."""

    repairs: list[Repair] = []
    declines: list[Decline] = []
    drifts: list[Drift] = []
    prepared_db: float | None = None
    """This compares the float graph after the quantizer's own rewrites with the graph before them."""


class RangeFacts(Facts):
    rewrites: PassFacts = PassFacts()
    """These came before calibration. `QuantizeFacts` includes them."""
    repairs: list[Repair] = []
    """These changed only the ranges."""


class Unfused(Facts):
    """Describes an activation with no Q before it, whose output range is wider than its clamp."""

    origin: Origin | None
    op: str
    producer: Origin | None
    clamp: tuple[float, float]
    output_range: tuple[float, float]


class Island(Facts):
    """Describes a data-movement operator in float, with nothing but quantized tensors around it."""

    origin: Origin | None
    op: str


class QuantizeFacts(PassFacts):
    quantized: bool
    unfused: list[Unfused]
    islands: list[Island]
    kept_float: list[str]
    """The spec keeps these calls out of quantization. They go by `Origin.node`."""
    live_buffers: int
    """The quantized graph still reads so many mutable buffers. They are only counted, since passes rename them."""
    pixels: dict[int, Port] = {}
    """At these positions the graph takes pixels, where the model takes normalised values."""


class Placement(Facts):
    """Describes one instruction, in the model's terms."""

    origins: list[Origin]
    requested: bool = False
    """The spec asked for it to be in float or on the CPU."""
    kept: list[str] = []
    """Within a delegate, it asked so for these calls. They go by `Origin.node`."""
    refusal: str | None = None
    """The partitioner left it out for this reason."""
    tensors: dict[str, str] = {}
    """For an Arm delegate, this maps each TOSA tensor to the `Origin.node` of its call."""

    def call_of(self, tensor: str) -> str | None:
        """Finds the call behind a compiler's name for a tensor, which at times has a suffix."""
        known = (name for name in self.tensors if f"{tensor}_".startswith(f"{name}_"))
        return self.tensors.get(max(known, key=len, default=""))


class LowerFacts(ProgramSignature):
    repairs: list[Repair]
    placements: dict[int, Placement]
    """The keys are the indices of `forward`'s instructions."""
    further_placements: dict[str, dict[int, Placement]] = {}
    declines: list[Decline] = []
    in_float: dict[str, str] = {}
    """This says why the quantizer left each of these calls in float. They go by `Origin.node`."""
    refusals: dict[str, str] = {}
    """This has the first reason that any partitioner gave against each call, even if another took it."""

    def placement(self, call: Instruction) -> Placement | None:
        if call.kernel:
            return Placement(
                origins=list(dict.fromkeys([*call.kernel.in_float, *call.kernel.on_cpu, *call.kernel.origins]))
            )
        return self.further_placements.get(call.method, self.placements).get(call.index)

    def origins(self, calls: Iterable[Instruction]) -> list[Origin]:
        placements = filter(None, map(self.placement, calls))
        return list(dict.fromkeys(origin for placement in placements for origin in placement.origins))
