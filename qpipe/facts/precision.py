"""How finely a model is quantized, and what that costs it."""

from dataclasses import dataclass
from typing import Any

from pydantic import field_serializer

from qpipe.facts import Facts
from qpipe.facts.search import Figures
from qpipe.spec.quantizer_section import Override, Rule, Scheme
from qpipe.spec.sections import Spec


@dataclass(frozen=True)
class Choice:
    """How one node is quantized."""

    scheme: str
    per_channel: bool


class Fidelity(Facts):
    """A quantized model against the float one, on calibration samples that its weights were not fitted to."""

    samples: int
    outputs_db: list[float]
    """Each about its mean, unless it holds probabilities."""
    part_db: float | None = None
    """The worst of the tensors that are concatenated into any output."""
    column_db: float | None = None
    """The worst column of any output, about its own mean."""
    top1_loss: float | None = None
    """What a classifier can be expected to lose, if its own confidence is to be believed."""

    @property
    def sqnr_db(self) -> float:
        return min(self.outputs_db if self.part_db is None else [*self.outputs_db, self.part_db])


class RecoveryFacts(Facts):
    """Any weights that it made are in a file beside these."""

    layers: int = 0
    """How many have recovered weights. None do where that measures no better."""
    nearest: Fidelity | None = None
    """With each weight at its nearest code."""
    recovered: Fidelity | None = None

    @property
    def fidelity(self) -> Fidelity | None:
        return self.recovered if self.layers else self.nearest


class RankedLayer(Facts):
    """Weights that get one number of bits. Noise is what reaches the outputs, as a share of their variation."""

    rules: list[Rule]
    """Empty if the spec gives its bits."""
    weights: int
    noise: dict[int, float]
    bytes: dict[int, int]
    """Like the noise, by bits."""


class RankedTensor(Facts):
    """Activations that share a scale."""

    rules: list[Rule]
    """The calls that make or read them. Empty if they have to keep their bits."""
    noise: float


class RankingFacts(Facts):
    layers: list[RankedLayer]
    tensors: list[RankedTensor]
    """The noisiest come first."""


class Precision(Facts):
    """What takes the place of `scheme: auto`."""

    scheme: Scheme = "a8w8"
    overrides: list[Override] = []
    """The spec's own come first."""

    @field_serializer("overrides")
    def as_written(self, overrides: list[Override]) -> list[dict[str, Any]]:
        return [rule.model_dump(exclude_none=True) for rule in overrides]

    def applied_to(self, spec: Spec) -> Spec:
        assert spec.quantization
        quantizer = spec.quantization.model_copy(update={"scheme": self.scheme, "overrides": self.overrides})
        return spec.model_copy(update={"quantizer": quantizer})


class Attempt(Facts):
    """One precision, as far as it was tried."""

    weight_bits: float
    """On average."""
    wide_tensors: int
    """How many it keeps in 16 bits."""
    pte_bytes: int
    """An estimate, unless there are `figures`."""
    fidelity: Fidelity
    figures: Figures | None = None
    over_budget: float = 0
    """The share by which it misses its budgets, summed over them."""
    score: float | None = None
    """On the evaluation samples, if it got that far."""
    problem: str | None = None
    """Any other finding against it."""

    def __str__(self) -> str:
        wide = f", 16 bits for {self.wide_tensors} of its tensors" if self.wide_tensors else ""
        return f"{self.weight_bits:.1f} bits a weight{wide}"


class PrecisionFacts(Facts):
    chosen: Precision
    is_locked: bool = False
    attempts: list[Attempt] = []
    """In the order of trying. There are none if the lock file chose, or if the target has one scheme."""
    best: Attempt | None = None
    consultations: int = 0
    """How many attempts ran on the evaluation data, the chosen one included."""
    too_large: Attempt | None = None
    """If nothing fits: the cheapest that is accurate enough, or else the most accurate."""
    too_coarse: Attempt | None = None
    """And the most accurate that is within the budget, or else the smallest."""
    curve: list[tuple[int, float]] = []
    """The size and the SQNR that the ranking predicts for other widths of the weights."""
