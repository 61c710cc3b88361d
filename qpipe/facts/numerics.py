"""Facts that come from running something."""

from typing import Self

from qpipe.facts import FORWARD, Facts, Origin


class Part(Facts):
    """Some of an output: one of the tensors that are concatenated into it, or some of its columns."""

    where: str
    origin: Origin | None
    sqnr_db: float


class LostClass(Facts):
    """One that is found less often than in float, by more than luck explains."""

    label: int
    samples: int
    """How many samples or elements belong to it."""
    in_float: int
    found: int

    @property
    def drop(self) -> float:
        """In its recall."""
        return (self.in_float - self.found) / self.samples


class SampleErrors(Facts):
    """A sample is lost if its error is half its size or more."""

    elements: int
    """In a sample, on average."""
    lost: int
    outliers: int
    """How many lie far from the output's mean."""
    lost_outliers: int
    """Their size is their distance from that."""


class OutputError(Facts):
    name: str
    sqnr_db: float
    parts: list[Part] = []
    is_choice: bool = False
    """Whether it holds indices, a mask or other integers. The SQNR is then that of the scores behind it."""
    variation_db: float | None = None
    """The SQNR about its mean."""
    column: Part | None = None
    """The worst, about its own mean."""
    samples: SampleErrors | None = None
    """None for probabilities and choices."""
    lost_classes: list[LostClass] = []
    """Of those that the float model chooses, whatever the labels are."""

    @property
    def judged_db(self) -> float:
        """Of the output as a whole."""
        return self.sqnr_db if self.variation_db is None else self.variation_db

    @property
    def offset_db(self) -> float:
        """What its mean adds to the plain SQNR."""
        return self.sqnr_db - self.judged_db


class Clipping(Facts):
    origin: Origin | None
    tensor: str
    share: float
    """Of the tensor's values, those well outside its range."""
    range: tuple[float, float]
    seen: tuple[float, float]
    upstream_share: float = 0
    """The largest share of any tensor that it is computed from."""


class NotFinite(Facts):
    """The first tensor on the way to an output that has NaN or infinity."""

    tensor: str
    value: str
    role: str
    sample: int
    origin: Origin | None = None


class Score(Facts):
    """Top-1 or the user's metric, beside what it would be if outputs had nothing to do with their labels."""

    metric: str
    value: float
    chance: float
    spread: float
    """The standard deviation of a score by chance."""
    without: list[float]
    """For each output: the score if that one alone had nothing to do with the labels."""


class Overrun(Facts):
    """State that leaves its calibrated range when the calls go on for longer than calibration's."""

    state: str
    """A buffer's name, or the label of an input that an output feeds."""
    method: str | None
    """The one that was called over and over. None for whole rounds."""
    calibrated_calls: int
    """The most that calibration made in a row."""
    range: tuple[float, float]
    calls: int
    reached: float


class BaselineFacts(Facts):
    """The model as it was given, run by PyTorch."""

    samples: int
    not_finite: NotFinite | None = None
    constant: list[str] = []
    """The outputs that are the same for every sample."""
    score: Score | None = None
    first_layer_size: float | None = None
    """The root mean square of the first matrix product's result, after any batch norm."""
    further_scores: dict[str, float] = {}
    """Top-1 of each method besides `forward` whose data has labels."""
    further_chances: dict[str, Score] = {}
    """The same, each beside chance."""
    overruns: list[Overrun] = []


class MeasureFacts(Facts):
    """The quantized graph against the float one, both run by PyTorch."""

    samples: int
    held_out: bool
    outputs: list[OutputError]
    clipping: list[Clipping]
    input_overshoot: float
    """The largest magnitude of any input, in steps of its scale."""
    metric: str | None
    float_score: float | None
    quantized_score: float | None
    weights_share: float | None = None
    """Of the worst output's error, what is left if no activation is rounded. Measured where the error is large."""
    lost_classes: list[LostClass] = []
    """By the labels of `forward`."""


class Deviation(Facts):
    """How far part of an output is from the quantized graph's, beside how far rounding alone could take it."""

    where: str
    steps: float
    rounding: float


class ShippedOutput(Facts):
    name: str
    float_sqnr_db: float
    quantized_sqnr_db: float
    worst: Deviation
    allowance: float = 0
    """What rounding can explain on average, as a share of the output's size. Of a choice, the share left open."""
    is_choice: bool = False


class Stretch(Facts):
    """Some steps of every sequence, counted from 1, and the worst output's SQNR against the float model in them."""

    first: int
    last: int
    sqnr_db: float


class RunFacts(Facts):
    """The serialized program against the quantized graph."""

    engines: list[str]
    """What really computed the outputs."""
    failure: str | None = None
    samples: int = 0
    outputs: list[ShippedOutput] = []
    score: float | None = None
    growth: list[Stretch] = []
    """For a model with state."""
    further_scores: dict[str, float] = {}
    lost_classes: dict[str, list[LostClass]] = {}
    """By the labels of each method that has some."""
    unrepeated: list[str] = []
    """The methods after which the model gives its first outputs again, and the program does not."""


class RunnerFacts(RunFacts):
    """The same, from the user's own runner."""

    float_score: float | None = None
    """On the samples that the runner got."""


class ConfirmFacts(Facts):
    """Whether the shipped bytes are the program that `RunFacts` describes."""

    failure: str | None = None


class ExpectationFacts(Facts):
    """A foreign program against the outputs that its owner expects."""

    engines: list[str] = []
    cannot_run: str | None = None
    failure: str | None = None
    outputs: list[OutputError] = []


class InferenceFacts(Facts):
    engines: list[str]
    samples: int


class Layer(Facts):
    """The calls between one quantized tensor and the next, such as a convolution with its batch norm and ReLU."""

    members: list[Origin]
    inputs: list[str]
    """The layers that feed it, by `id`."""
    runs_on: str
    accumulated_db: float | None = None
    """Its result in the quantized graph, against the float graph."""
    alone_db: float | None = None
    """The model's outputs when only this layer is quantized, against the float graph."""
    weights_db: float | None = None
    """The same when only its weights are. Measured for the worst layers."""
    saturation: float | None = None
    cycles: int | None = None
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
    """The layers before there is a program, so with no place and no cycles."""

    samples: int
    layers: list[Layer]


class TraceFacts(SensitivityFacts):
    """The layers of a program."""

    divergence: str | None = None
    """The first partition or kernel whose result is not the quantized graph's."""
    diverging: list[Origin] = []

    def only(self, method: str) -> Self:
        return self.model_copy(update={"layers": [layer for layer in self.layers if layer.method == method]})


class Tolerance(Facts):
    """How far a device's output may be from the host's, in the output's own type."""

    below: float
    """An element passes if it is equal, or differs by less than this."""
    outliers: int = 0
    """How many elements need not."""


class SelfTestFacts(Facts):
    """The stored calls are in `jobs.CALLS`, in the format that the step describes."""

    calls: int = 0
    tolerances: list[Tolerance] = []
    cannot_run: str | None = None


class Written(Facts):
    """For a step whose result is its files."""
