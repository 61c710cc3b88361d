"""Facts about the model, its data, and its quantized and lowered graphs."""

from qpipe.facts import Decline, Facts, Origin, Port, Repair
from qpipe.facts.program import Instruction
from qpipe.facts.signature import ProgramSignature
from qpipe.spec.sections import Preprocess


class Drawn(Facts):
    """Weights that still have the random values which they were made with, though that seems not to be meant."""

    names: list[str]
    checkpoint: str | None = None
    """A file in the project that holds other values for them."""


class ExportFacts(ProgramSignature):
    sqnr_db: list[float]
    """For each output: the exported graph against the module, over several calls."""
    state: list[str]
    """The buffers that one call writes and the next one reads."""
    modules: dict[str, str]
    """Each module's class, by its name."""
    quantized: bool
    """Whether the source was quantized already."""
    example_peaks: list[float] | None
    """The largest magnitude in each example input, if the source gave any."""
    preprocess: Preprocess | None
    writers: dict[str, list[str]] = {}
    """If it has several methods: those that write each buffer of `state`."""
    untied: dict[str, str] = {}
    """The outputs that look like the next value of an input, and feed none. Both go by their labels."""

    buffers_db: dict[str, float] = {}
    """The same as `sqnr_db` for each buffer that the graph and the module leave with different values."""
    python_state: list[str] = []
    """The Python variables that calls change, and that later calls depend on."""
    drawn: Drawn | None = None

    @property
    def has_state(self) -> bool:
        return bool(self.state or self.feeds)


class Spread(Facts):
    """The values of one input, over all samples."""

    name: str
    low: float
    high: float
    std: float
    first_not_finite: int | None
    varies: bool
    whole_numbers: bool
    stored_dtype: str


class Span(Facts):
    """The type in which the samples of one input were stored, and their least and greatest finite value."""

    dtype: str
    low: float
    high: float
    start: float | None = 0
    """The value of all elements of the first sample, which is where a fed input starts. None if they differ."""


class Reading(Facts):
    """What was taken from the user's files."""

    kind: str | None = None
    """`arrays`, `tables`, `pictures`, `sounds`, `source` or `random`."""
    spans: list[Span] = []
    """For each input."""
    columns: list[str] = []
    """The CSV columns or the arrays, in order."""
    labels: str | None = None
    classes: list[str] = []
    """The names of the classes, where folders or a file of labels give them."""
    skipped: int = 0
    """How many files in a folder are of other kinds."""
    sequences: int = 0
    """How many the samples are divided into, if they are."""
    sample_rate: int | None = None
    """Of WAV files, in Hz."""


class SampleFacts(Facts):
    count: int
    inputs: list[Spread]
    distinct: int | None = None
    """How many samples differ from each other, if that is only a few."""
    labelled: bool
    random: bool
    reading: Reading = Reading()
    further: dict[str, "SampleFacts"] = {}
    """For each method with data besides `forward`. `inputs` has theirs too."""


class CalibrationFacts(SampleFacts):
    pass


class EvaluationFacts(SampleFacts):
    pass


class Drift(Facts):
    """The float graph after a fix, against the graph before it."""

    fix: str
    exact: bool
    sqnr_db: float


class FloatRewrites(Facts):
    """Says what the passes did before calibration. `QuantizeFacts` repeats it, with what the later ones did."""

    repairs: list[Repair] = []
    declines: list[Decline] = []
    drifts: list[Drift] = []
    prepared_db: float | None = None


class RangeFacts(Facts):
    rewrites: FloatRewrites = FloatRewrites()
    repairs: list[Repair] = []
    """These changed only the ranges."""


class Unfused(Facts):
    """An activation with no Q before it, whose output range is wider than its clamp."""

    origin: Origin | None
    op: str
    producer: Origin | None
    clamp: tuple[float, float]
    output_range: tuple[float, float]


class Island(Facts):
    """A data-movement operator in float, with nothing but quantized tensors around it."""

    origin: Origin | None
    op: str


class QuantizeFacts(Facts):
    quantized: bool
    repairs: list[Repair]
    drifts: list[Drift]
    unfused: list[Unfused]
    islands: list[Island]
    kept_float: list[str]
    """The calls that the spec keeps out of quantization, by `Origin.node`."""
    live_buffers: int
    """How many mutable buffers the quantized graph still reads. Passes rename them."""
    declines: list[Decline] = []
    prepared_db: float | None = None
    """The float graph after the quantizer's own rewrites, against the graph before them."""
    pixels: dict[int, Port] = {}
    """By position, the inputs at which the graph takes pixels where the model takes normalised values."""


class Placement(Facts):
    """One instruction, in the model's terms."""

    origins: list[Origin]
    requested: bool = False
    """Whether the spec asked for it to be in float or on the CPU."""
    refusal: str | None = None
    """Why the partitioner left it out."""
    tensors: dict[str, str] = {}
    """For an Arm delegate: the call that each TOSA tensor comes from, by `Origin.node`."""


class LowerFacts(ProgramSignature):
    repairs: list[Repair]
    placements: dict[int, Placement]
    """By instruction of `forward`."""
    further_placements: dict[str, dict[int, Placement]] = {}
    """The same for each other method."""
    declines: list[Decline] = []

    def placement(self, step: Instruction) -> Placement | None:
        return self.further_placements.get(step.method, self.placements).get(step.index)
