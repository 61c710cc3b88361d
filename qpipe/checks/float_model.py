"""Does the model work before anything is done to it?"""

from collections.abc import Iterator

from qpipe.checks._base import Check, Evidence, Finding
from qpipe.errors import listing
from qpipe.facts.model import CalibrationFacts, EvaluationFacts, ExportFacts
from qpipe.facts.numerics import BaselineFacts

_FEWEST_SAMPLES = 8
_LOADED = "see that `model.weights` names the trained weights"


class FloatModel(Check):
    """The float model's outputs are finite, vary from sample to sample, and beat chance on the labels.

    Every other comparison takes the float model to be right. One with forgotten weights, or with labels that are
    shifted by a class, is quantized faithfully and is useless. Chance is what the same outputs score against the same
    labels in another order. Named classes have to be as many as the model's. NaN or infinity is an error, which names
    the first tensor that has it; the rest warn.

    Check `model.weights`, the preprocessing and the labels, by running the model outside qpipe.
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
        classes, scores = samples.reading.classes, evidence[ExportFacts].outputs[0]
        is_counted = model.score and model.score.metric == "top1" and "float" in scores.dtype
        if is_counted and not all(map(str.isdecimal, classes)) and len(classes) not in scores.shape:
            yield Finding(
                severity="warning",
                message=f'the labels name {len(classes)} classes, and "{scores.name}" has the shape {scores.shape}',
                why="names are numbered in sorted order, so one that is missing shifts those after it",
                hint="give every class a folder, even an empty one, or label with the classes' numbers",
            )
        if (score := model.score) and is_at_chance(model):
            yield Finding(
                severity="warning",
                message=f"{score.metric} of {subject} is {score.value:.4f}, and chance gives {score.chance:.4f}",
                why="accuracy that holds then says nothing about the program",
                hint=f"{_LOADED}, that the labels count from 0 in the model's order, and the preprocessing",
            )


def is_at_chance(model: BaselineFacts) -> bool:
    """No spread means that order does not matter, as with labels of one class, so that chance is not known."""
    if not (score := model.score) or model.samples < _FEWEST_SAMPLES:
        return False
    if score.metric != "top1":
        return score.spread > 0 and score.value <= score.chance + 2 * score.spread
    if not score.spread:
        return score.value == 0
    # Untrained weights put a whole class under one label, so by luck they stray further than the spread says.
    is_slight = score.value < score.chance + (1 - score.chance) / 4
    return is_slight and score.value <= max(2 * score.chance, score.chance + 3 * score.spread)
