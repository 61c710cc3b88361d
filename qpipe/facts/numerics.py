"""Defines the facts that come from running a graph or a program."""

from typing import Self

from qpipe.facts import FORWARD, Facts, Origin
from qpipe.facts.model import DetectionTable
from qpipe.facts.precision import Choice


class Part(Facts):
    """Describes part of an output: one of the tensors that are concatenated into it, or some of its columns."""

    where: str
    origin: Origin | None
    sqnr_db: float


class LostClass(Facts):
    """Describes a class that is found less often than in float, by more than chance explains."""

    label: int
    samples: int
    """This many samples or elements belong to the class."""
    in_float: int
    found: int

    @property
    def drop(self) -> float:
        """Returns the drop in the class's recall."""
        return (self.in_float - self.found) / self.samples


class SampleErrors(Facts):
    """Counts the lost samples, which are those whose error is half their size or more."""

    elements: int
    """A sample has this many elements on average."""
    lost: int
    outliers: int
    """This many samples lie far from the output's mean."""
    lost_outliers: int
    """An outlier's size is its distance from that mean."""


class DetectionErrors(Facts):
    """Compares detections with those of a reference, as sets."""

    detections: int
    """The reference has so many, in all samples."""
    certain: int
    """No rounding could take these from it."""
    faults: int
    """So many are lost, added or moved, although no near tie explains that."""
    first_fault: str | None
    recall: float | None
    """This share of the float model's detections is there too."""


class OutputError(Facts):
    name: str
    sqnr_db: float
    parts: list[Part] = []
    is_choice: bool = False
    """A choice holds indices, a mask or other integers. Its SQNR is that of the scores that it is chosen from."""
    variation_db: float | None = None
    """This is the SQNR with the output's mean removed."""
    column: Part | None = None
    """This is the worst column, with its own mean removed."""
    samples: SampleErrors | None = None
    """This is None for probabilities and choices."""
    lost_classes: list[LostClass] = []
    """These go by the classes that the float model chooses, whatever the labels are."""
    agreement: float | None = None
    """Both graphs choose one class on this share of the samples. It is None unless the output can be class scores."""
    detections: DetectionErrors | None = None
    """The output that has a detector's boxes has this."""

    @property
    def judged_db(self) -> float:
        return self.sqnr_db if self.variation_db is None else self.variation_db

    @property
    def offset_db(self) -> float:
        """Returns how much the output's mean adds to its plain SQNR."""
        return self.sqnr_db - self.judged_db


class Clipping(Facts):
    origin: Origin | None
    tensor: str
    share: float
    """This share of the tensor's values lies well outside its range."""
    range: tuple[float, float]
    seen: tuple[float, float]
    upstream_share: float = 0
    """This is the largest `share` of any tensor that this one is computed from."""


class NotFinite(Facts):
    """Names the first tensor on the way to an output that has NaN or infinity."""

    tensor: str
    value: str
    role: str
    sample: int
    origin: Origin | None = None


class Score(Facts):
    """Holds top-1 or the user's metric, and what it would be if the outputs were unrelated to their labels."""

    metric: str
    value: float
    chance: float
    spread: float
    """This is the standard deviation of a score by chance."""
    without: list[float]
    """Each entry is the score if that one output were unrelated to the labels."""


class Overrun(Facts):
    """Describes state that leaves its calibrated range when the calls go on for longer than in calibration."""

    state: str
    """This is a buffer's name, or the label of an input that an output feeds."""
    through: str | None = None
    """The state is a counter, and this operator's result, which is computed from it, leaves its range."""
    method: str | None
    """This method was called over and over. None means that all methods were called in turn."""
    calibrated_calls: int
    """Calibration made at most this many calls in a row."""
    range: tuple[float, float]
    calls: int
    reached: float


class BaselineFacts(Facts):
    """Describes the model as it was given, run by PyTorch or by a quantized file's own runtime."""

    samples: int
    runtime_steps: list[float | None] = []
    """If that runtime gave the outputs, this has their scales."""
    not_finite: NotFinite | None = None
    constant: list[str] = []
    """These outputs are the same for every sample."""
    score: Score | None = None
    first_layer_size: float | None = None
    """This is the root mean square of the first matrix product's result, after any batch norm."""
    further_chances: dict[str, Score] = {}
    """This has the top-1 of each method besides `forward` whose data has labels."""
    overruns: list[Overrun] = []

    @property
    def further_scores(self) -> dict[str, float]:
        return {name: score.value for name, score in self.further_chances.items()}


class MeasureFacts(Facts):
    """Compares the quantized graph with the float one, both run by PyTorch."""

    samples: int
    held_out: bool
    outputs: list[OutputError]
    clipping: list[Clipping]
    input_overshoot: float
    """This is the largest magnitude of any input, in quantization steps."""
    metric: str | None
    float_score: float | None
    quantized_score: float | None
    weights_share: float | None = None
    """This share of the worst output's error remains if no activation is rounded. Only large errors get one."""
    lost_classes: list[LostClass] = []
    """These go by the labels of `forward`."""
    tables: list[DetectionTable] = []
    agreement: float | None = None
    """This covers the choices that those labels are for. Each output has its own figure, which needs no labels."""


class Deviation(Facts):
    """Says how far part of an output is from the quantized graph's, and how far rounding alone could take it."""

    where: str
    steps: float
    rounding: float


class ShippedOutput(Facts):
    name: str
    float_sqnr_db: float
    quantized_sqnr_db: float
    worst: Deviation
    allowance: float = 0
    """Rounding can explain this share of the output's size on average, or leaves this share of a choice open."""
    is_choice: bool = False
    agreement: float | None = None
    """The program chooses the float model's class on this share of the samples."""
    detections: DetectionErrors | None = None
    codes_off: int | None = None
    """This is the greatest distance from the codes that a quantized file's own runtime gives."""


class Stretch(Facts):
    """Holds the worst output's SQNR against float over some positions of every sequence, counted from 1."""

    first: int
    last: int
    sqnr_db: float


class RunFacts(Facts):
    """Compares the serialized program with the quantized graph."""

    engines: list[str]
    """These are what really computed the outputs."""
    failure: str | None = None
    samples: int = 0
    outputs: list[ShippedOutput] = []
    score: float | None = None
    agreement: float | None = None
    """This covers the choices that the labels of `forward` are for."""
    growth: list[Stretch] = []
    """Only a model with state has these."""
    further_scores: dict[str, float] = {}
    lost_classes: dict[str, list[LostClass]] = {}
    """Each method that has labels has an entry."""
    unrepeated: list[str] = []
    """After these methods the model gives its first outputs again, and the program does not."""


class RunnerFacts(RunFacts):
    """Compares the program, as the user's own runner ran it, with the quantized graph."""

    float_score: float | None = None
    """This covers only the samples that the runner got."""


class ConfirmFacts(Facts):
    """Says whether the shipped bytes are the program that `RunFacts` describes."""

    failure: str | None = None


class ExpectationFacts(Facts):
    """Compares a program from another tool with the outputs that its owner expects."""

    engines: list[str] = []
    cannot_run: str | None = None
    failure: str | None = None
    outputs: list[OutputError] = []


class InferenceFacts(Facts):
    engines: list[str]
    samples: int


class Layer(Facts):
    """Groups the calls between one quantized tensor and the next, such as a convolution, its batch norm and ReLU."""

    members: list[Origin]
    inputs: list[str]
    """These are the `id`s of the layers that feed it."""
    runs_on: str
    accumulated_db: float | None = None
    """This compares the layer's result in the quantized graph with that in the float graph."""
    alone_db: float | None = None
    """This compares the model's outputs with the float graph's when only this layer is quantized."""
    weights_db: float | None = None
    """This is `alone_db` with only the layer's weights quantized. Only the worst layers have it."""
    saturation: float | None = None
    choice: Choice | None = None
    weight_bits: int | None = None
    """The spec and its searches give the layer these settings. It has none if it stays in float."""
    cycles: int | None = None
    instructions: int | None = None
    latency_ms: float | None = None
    flash_bytes: int | None = None
    """In a standalone program, its weights take so much. Layers share the code."""
    ram_bytes: int | None = None
    """So much of the arena is in use while it runs."""
    method: str = FORWARD

    @property
    def id(self) -> str:
        return self.members[0].node

    @property
    def label(self) -> str:
        first = self.members[0]
        return first.node if first.op == "input" else first.module or str(first)

    @property
    def operators(self) -> str:
        return "+".join(origin.op for origin in self.members)


class SensitivityFacts(Facts):
    """Lists the layers before there is a program, so without where they run or their cycles."""

    samples: int
    layers: list[Layer]


class Residence(Facts):
    """Says where a tensor lies in the arena, and from which call of its method to which."""

    method: str
    layer: str
    """This names what writes it."""
    offset: int
    bytes: int
    first: int
    last: int


class TraceFacts(SensitivityFacts):
    arena: list[Residence] = []
    """Only a standalone program has these."""
    divergence: str | None = None
    """This names the first partition or kernel whose result is not the quantized graph's."""
    diverging: list[Origin] = []

    def only(self, method: str) -> Self:
        own = {key: [x for x in getattr(self, key) if x.method == method] for key in ("layers", "arena")}
        return self.model_copy(update=own)


class Tolerance(Facts):
    """Says how far a device's output may be from the host's, in the output's own type."""

    below: float
    """An element passes if it is equal, or differs by less than this."""
    outliers: int = 0
    """This many elements may fail."""


class FeedFacts(Facts):
    """Records the initial values of the inputs that outputs feed."""

    starts: dict[int, str]
    """Each input's index maps to the bytes that verification began with, in hexadecimal. They repeat to fill it."""


class SelfTestFacts(Facts):
    """Describes the self-test. Its stored calls are in `jobs.CALLS`, in the format that its step describes."""

    calls: int = 0
    tolerances: list[Tolerance] = []
    cannot_run: str | None = None


class Written(Facts):
    """Stands for the result of a step that only writes files."""
