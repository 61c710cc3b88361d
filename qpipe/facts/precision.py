"""Records how finely a model is quantized, and how much accuracy that costs."""

from dataclasses import dataclass
from typing import Any, Self

from pydantic import field_serializer

from qpipe.facts import Facts
from qpipe.facts.search import Figures
from qpipe.spec.quantizer_section import Override, Rule, Scheme
from qpipe.spec.sections import Spec


@dataclass(frozen=True)
class Choice:
    """Says how one node is quantized."""

    scheme: str
    per_channel: bool


class Fidelity(Facts):
    """Compares a quantized model with the float one, on calibration samples that its weights were not fitted to."""

    samples: int
    outputs_db: list[float]
    """Each output's SQNR is taken about its mean, unless the output holds probabilities."""
    part_db: float | None = None
    """This is the lowest SQNR of the tensors that are concatenated into an output."""
    column_db: float | None = None
    """This is the lowest SQNR of any output's columns, each taken about its own mean."""
    top1_loss: float | None = None
    """A classifier can be expected to lose this much top-1 accuracy, going by its own confidence."""

    @property
    def sqnr_db(self) -> float:
        return min(self.outputs_db if self.part_db is None else [*self.outputs_db, self.part_db])


class RecoveryFacts(Facts):
    """Says what fitting the weights to the samples gained. The fitted weights are in a file beside these facts."""

    layers: int = 0
    """This many layers have recovered weights. None do if recovery measures no better."""
    nearest: Fidelity | None = None
    """This is measured with each weight rounded to its nearest code."""
    recovered: Fidelity | None = None

    @property
    def fidelity(self) -> Fidelity | None:
        return self.recovered if self.layers else self.nearest


class RankedLayer(Facts):
    """Describes weights that share a bit width. Noise is measured at the outputs, as a share of their variation."""

    rules: list[Rule]
    """There are none if the spec sets the layer's width."""
    weights: int
    noise: dict[int, float]
    bytes: dict[int, int]
    """The size and the noise are both keyed by bit width."""


class Widening(Facts):
    """Gives 16 bits to some calls, besides those of the widenings before it."""

    rules: list[Rule]
    noise: float
    """It removes so much noise."""
    tensors: int
    """So many tensors then have 16 bits."""


class RankingFacts(Facts):
    layers: list[RankedLayer]
    widenings: list[Widening]
    """Those that remove the most noise for the work that they add come first."""
    other_noise: float
    """This is the noise of the activations that cannot be widened."""


class Precision(Facts):
    """Holds the settings that a search has chosen, for `scheme: auto` or for a spec that names no scheme."""

    scheme: Scheme = "a8w8"
    overrides: list[Override] = []
    """The spec's own overrides come first."""

    @field_serializer("overrides")
    def as_written(self, overrides: list[Override]) -> list[dict[str, Any]]:
        return [rule.model_dump(exclude_none=True) for rule in overrides]

    @classmethod
    def plain(cls, spec: Spec, scheme: Scheme = "a8w8") -> Self:
        """Returns one scheme for everything that the spec's own overrides leave open."""
        assert spec.quantization
        return cls(scheme=scheme, overrides=spec.quantization.overrides)

    def applied_to(self, spec: Spec) -> Spec:
        assert spec.quantization
        quantizer = spec.quantization.model_copy(update={"scheme": self.scheme, "overrides": self.overrides})
        return spec.model_copy(update={"quantizer": quantizer})


class Attempt(Facts):
    """Records the trial of one precision, as far as it went."""

    weight_bits: float
    """This is the mean over all weights."""
    wide_tensors: int
    """This many tensors have 16 bits."""
    is_uniform: bool = False
    """Its scheme is `a16w8`."""
    pte_bytes: int
    """This is an estimate, unless there are `figures`."""
    fidelity: Fidelity
    figures: Figures | None = None
    over_budget: float = 0
    """This sums the shares by which the program exceeds each budget."""
    score: float | None = None
    """The score is measured on the evaluation samples, if the trial got that far."""
    problem: str | None = None
    """This is the first other finding against the precision."""

    def __str__(self) -> str:
        return f"{self.weight_bits:.1f} bits a weight" + (f", {self.widths}" if self.widths else "")

    @property
    def widths(self) -> str | None:
        if self.is_uniform:
            return "16 bits for all of its tensors"
        return f"16 bits for {self.wide_tensors} of its tensors" if self.wide_tensors else None


class PrecisionFacts(Facts):
    chosen: Precision
    is_locked: bool = False
    by_need: bool = False
    """The spec names no scheme. The first attempt then has 8 bits, and its problem is why there was a search."""
    attempts: list[Attempt] = []
    """They are listed in the order tried. There are none if the lock file chose, or if the target has one scheme."""
    best: Attempt | None = None
    consultations: int = 0
    """This many attempts ran on the evaluation data, the chosen one included."""
    too_large: Attempt | None = None
    """If nothing fits, this is the cheapest attempt that is accurate enough, or else the most accurate."""
    too_coarse: Attempt | None = None
    """If nothing fits, this is the most accurate attempt within the budget, or else the smallest."""
    curve: list[tuple[int, float]] = []
    """The ranking predicts these sizes and SQNRs for other widths of the weights."""
