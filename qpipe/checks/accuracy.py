import math
from collections.abc import Iterator

from pydantic import Field

from qpipe.checks._advice import more_precision, with_losses
from qpipe.checks._base import Check, Evidence, Finding, Skip
from qpipe.facts import FORWARD, places
from qpipe.facts.board import BoardFacts
from qpipe.facts.model import CalibrationFacts, EvaluationFacts, ExportFacts, SampleFacts
from qpipe.facts.numerics import BaselineFacts, LostClass, MeasureFacts, RunFacts, RunnerFacts


class Accuracy(Check):
    """The program's top-1 accuracy, or your own metric, is close to the float model's and at least `min`.

    The check needs `labels` in the evaluation data, or a function under `verify.metric`. A .pt2 that was already
    quantized has no float model, so the program is compared with the quantized one, and only `min` sets an absolute
    limit.

    Top-1 accuracy hides the loss of a rare class, so each class's recall may drop by at most `max_class_drop`. A class
    is reported only if it loses at least three samples, and more than chance explains.

    Both limits on the drop also apply to every other method whose data has labels.

    A finding names the layers that lose the most, and why. `scheme: auto` gives each layer the bits that it needs.
    """

    name = "accuracy"

    max_drop: float | None = Field(None, ge=0)
    """The score may drop by this much. The default is 0.01, or for top-1 one sample if that is more."""
    max_class_drop: float = Field(0.5, ge=0, le=1)
    """The recall of any one class may drop by this much."""
    min: float | None = None
    """The score has to be at least this, whatever the float model scores."""

    def _limit(self, metric: str | None, samples: int) -> float:
        return max(0.01, 1 / samples if metric == "top1" else 0) if self.max_drop is None else self.max_drop

    def holds(self, measured: MeasureFacts, score: float | None) -> bool:
        if measured.float_score is None or score is None:
            return False
        return round(measured.float_score - score, 9) <= self._limit(measured.metric, measured.samples)

    def allowed_drop(self, model: BaselineFacts) -> float | None:
        """Returns how far top-1 accuracy may drop, or None if that is not what is checked."""
        if self.severity == "off" or not model.score or model.score.metric != "top1":
            return None
        limit = self._limit("top1", model.samples)
        return limit if self.min is None else min(limit, model.score.value - self.min)

    def shortfall(self, measured: MeasureFacts) -> Finding | None:
        """Checks the score of the quantized graph, which predicts the program's."""
        score = measured.quantized_score
        if self.severity == "off" or score is None or measured.float_score is None:
            return None
        if not self.holds(measured, score) or (self.min is not None and round(score, 9) < self.min):
            message = f"{measured.metric} is {score:.4f}, against {measured.float_score:.4f} in float"
        elif lost := self._beyond_limit(measured.lost_classes):
            message = _recall(lost[0], [])
        else:
            return None
        return Finding(check=self.name, severity=self.severity or "error", message=message, hint="")

    def run(self, evidence: Evidence) -> Iterator[Finding]:
        measured = evidence[MeasureFacts]
        yield from self._of_further_methods(evidence)
        if measured.float_score is None or measured.quantized_score is None:
            if self.min is not None:
                hint = "name the labels with data.evaluation.labels, or a function with verify.metric"
                yield Finding(message=f"the score has to be {self.min:g}, and there are no labels to score", hint=hint)
            if (shipped := evidence.get(RunFacts)) and shipped.further_scores:
                return
            raise Skip("the evaluation data has no labels")
        if not evidence.spec.verify.enabled:
            subject = f"{measured.metric} of the quantized graph"
            yield from self._below_least(subject, measured.quantized_score, evidence)
            yield from self._of_classes(FORWARD, measured.lost_classes, evidence)
        if (run := evidence[RunFacts]).score is None:
            raise Skip("the program does not run")
        yield from self._below_least(f"{measured.metric} of the program", run.score, evidence)
        if self.holds(measured, run.score):  # otherwise the classes would only repeat the finding
            yield from self._of_classes(FORWARD, run.lost_classes.get(FORWARD, []), evidence)
        reference = "for the quantized model that was given" if evidence[ExportFacts].quantized else "in float"
        runs: list[tuple[str, MeasureFacts, RunFacts]] = [("the program", measured, run)]
        board = evidence.get(BoardFacts)
        for other in (evidence.get(RunnerFacts), board and board.if_unjudged):
            if other and other.score is not None:
                subset = measured.model_copy(update={"float_score": other.float_score, "samples": other.samples})
                runs.append((f"the program under {other.engines[0]}", subset, other))
        for subject, baseline, run in runs:
            if not self.holds(baseline, run.score):
                scores = f"{run.score:.4f}, against {baseline.float_score:.4f} {reference}"
                enough = math.ceil(round(100 * ((baseline.float_score or 0) - (run.score or 0)), 7)) / 100
                accept = f"allow that with checks: {{accuracy: {{max_drop: {enough:g}}}}}"
                finding = Finding(
                    message=f"{baseline.metric} of {subject} is {scores}",
                    why=f"on {run.samples} samples it may drop by {self._limit(baseline.metric, run.samples):.4g}",
                    hint=f"{more_precision(evidence, _scored(evidence))}; or {accept}",
                )
                yield with_losses(finding, evidence, _scored(evidence))

    def _beyond_limit(self, lost: list[LostClass]) -> list[LostClass]:
        return [x for x in lost if round(x.drop, 9) > self.max_class_drop]

    def _of_classes(self, method: str, lost: list[LostClass], evidence: Evidence) -> Iterator[Finding]:
        if lost := self._beyond_limit(lost):
            samples: SampleFacts = evidence.get(EvaluationFacts) or evidence[CalibrationFacts]
            names = samples.further.get(method, samples).reading.classes
            others = f"; {len(lost) - 1} more lose as much" if len(lost) > 1 else ""
            output = _scored(evidence, method)
            advice = more_precision(evidence, output)
            finding = Finding(
                message=_recall(lost[0], names),
                why=f"a class's recall may drop by {self.max_class_drop:g}, however rare the class is{others}",
                hint=f"add samples of that class to the calibration data; if it has some, {advice}",
                method=method,
            )
            yield with_losses(finding, evidence, output)

    def _of_further_methods(self, evidence: Evidence) -> Iterator[Finding]:
        for name, score in run.further_scores.items() if (run := evidence.get(RunFacts)) else ():
            samples = evidence.get(EvaluationFacts) or evidence[CalibrationFacts]
            own, count = evidence[BaselineFacts].further_scores[name], samples.further[name].count
            if round(own - score, 9) > self._limit("top1", count):
                finding = Finding(
                    message=f"top1 of the program is {score:.4f}, against {own:.4f} in float",
                    why=f"on {count} samples it may drop by {self._limit('top1', count):.4g}",
                    hint=more_precision(evidence, _scored(evidence, name)),
                    method=name,
                )
                yield with_losses(finding, evidence, _scored(evidence, name))
            else:
                yield from self._of_classes(name, evidence[RunFacts].lost_classes.get(name, []), evidence)

    def _below_least(self, subject: str, score: float, evidence: Evidence) -> Iterator[Finding]:
        if self.min is None or round(score, 9) >= self.min:
            return
        message = f"{subject} is {score:.4f}, and has to be at least {self.min:g}"
        if round(own := evidence[MeasureFacts].float_score or 0, 9) < self.min:
            yield Finding(message=message, hint=f"the model itself scores only {own:.4f}, so train it further")
        else:
            finding = Finding(message=message, hint=more_precision(evidence, _scored(evidence)))
            yield with_losses(finding, evidence, _scored(evidence))


def _scored(evidence: Evidence, method: str = FORWARD) -> int | None:
    """Gives the output that a method's score depends on, or None for a metric that may read any."""
    is_own = method == FORWARD and evidence[MeasureFacts].metric != "top1"
    return None if is_own else places(evidence[ExportFacts].outputs, method)[0]


def _recall(lost: LostClass, names: list[str]) -> str:
    name = f'"{names[lost.label]}"' if lost.label < len(names) else lost.label
    return (
        f"class {name} is found in {lost.found:,} of its {lost.samples:,} samples, against {lost.in_float:,} in float"
    )
