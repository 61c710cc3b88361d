from collections.abc import Iterator

from qpipe.checks._base import Check, Evidence, Finding
from qpipe.errors import listing
from qpipe.facts import FORWARD
from qpipe.facts.model import CalibrationFacts, EvaluationFacts, ExportFacts, SampleFacts
from qpipe.facts.numerics import BaselineFacts, Score

_FEWEST_SAMPLES = 8
_LOADED = "see that `model.weights` names the trained weights"


class FloatModel(Check):
    """The float model's outputs are finite, vary from sample to sample, and beat chance on the labels.

    Every other comparison assumes that the float model is right. A model whose weights were never loaded, or whose
    labels are shifted by a class, is quantized faithfully and is useless. Chance is what the same outputs score against
    shuffled labels. If the data names its classes, it has to name as many as the model has. NaN or infinity is an
    error, which names the first tensor that has it; the rest are warnings. Every method that has labels is scored.

    Without labels, the check warns of weights that still have their random initial values. If the model's source seeds
    torch itself, such weights count as intended, unless a checkpoint with other weights lies beside it.

    Run the model outside qpipe to check `model.weights`, the preprocessing and the labels.
    """

    name = "float-model"

    def run(self, evidence: Evidence) -> Iterator[Finding]:
        model, samples = evidence[BaselineFacts], evidence.get(EvaluationFacts) or evidence[CalibrationFacts]
        subject = "the quantized model that was given" if evidence[ExportFacts].quantized else "the float model"
        if found := model.not_finite:
            yield Finding(
                message=f"{found.tensor} has {found.value} in {subject}, on {found.role} sample {found.sample}",
                why="it reaches an output, and no program can be compared with that",
                hint="mend the weights, or keep the operator's argument where it has a result",
                origin=found.origin,
            )
        if model.constant and any(spread.varies for spread in samples.inputs):
            names = listing(f'"{name}"' for name in model.constant)
            yield Finding(
                severity="warning",
                message=f"{subject} gives the same {names} for all {model.samples} samples",
                why="a program that ignored its inputs would pass every comparison",
                hint=f"{_LOADED}, and that the samples are preprocessed as in training",
            )
        scores = ({FORWARD: model.score} if model.score else {}) | model.further_chances
        for method, score in scores.items():
            yield from _scored(evidence, subject, method, score, samples.further.get(method, samples))
        can_tell = model.samples >= _FEWEST_SAMPLES and any(score.spread for score in scores.values())
        if (drawn := evidence[ExportFacts].drawn) and not can_tell:
            which = f"the weights {listing(drawn.names, 4)} were drawn at random, and never loaded"
            yield Finding(
                severity="warning",
                message=f"{which} from {drawn.checkpoint}" if drawn.checkpoint else which,
                why="an untrained model passes every comparison, and there are no labels to show that it is useless",
                hint=f"{_LOADED}; if random ones are meant, call torch.manual_seed in the model's source"
                if not drawn.checkpoint
                else "name that file under `model.weights`",
            )


def _scored(evidence: Evidence, subject: str, method: str, score: Score, samples: SampleFacts) -> Iterator[Finding]:
    classes, output = samples.reading.classes, evidence[ExportFacts].only(method).outputs[0]
    is_counted = score.metric == "top1" and "float" in output.dtype
    if is_counted and not all(map(str.isdecimal, classes)) and len(classes) not in output.shape:
        yield Finding(
            severity="warning",
            message=f'the labels name {len(classes)} classes, and "{output.name}" has the shape {output.shape}',
            why="names are numbered in sorted order, so one that is missing shifts those after it",
            hint="give every class a folder, even an empty one, or label with the classes' numbers",
            method=method,
        )
    if is_chance(score, evidence[BaselineFacts].samples if method == FORWARD else samples.count):
        yield Finding(
            severity="warning",
            message=f"{score.metric} of {subject} is {score.value:.4f}, and chance gives {score.chance:.4f}",
            why="accuracy that holds then says nothing about the program",
            hint=f"{_LOADED}, that the labels count from 0 in the model's order, and the preprocessing",
            method=method,
        )


def is_chance(score: Score, samples: int) -> bool:
    """Tells whether a score is no better than chance. With no spread, as with one class, chance is unknown."""
    if samples < _FEWEST_SAMPLES:
        return False
    if score.metric != "top1":
        return score.spread > 0 and score.value <= score.chance + 2 * score.spread
    if not score.spread:
        return score.value == 0
    # Untrained weights put a whole class under one label, so by luck they stray further than the spread says.
    is_slight = score.value < score.chance + (1 - score.chance) / 4
    return is_slight and score.value <= max(2 * score.chance, score.chance + 3 * score.spread)
