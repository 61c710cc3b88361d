"""Are the samples fit to calibrate on?"""

from collections.abc import Iterator

from pydantic import Field

from qpipe.checks._base import Check, Evidence, Finding, Skip
from qpipe.facts import FORWARD
from qpipe.facts.model import CalibrationFacts, EvaluationFacts, ExportFacts, Spread
from qpipe.facts.numerics import BaselineFacts

_LARGE_RESULT = 16


class CalibrationData(Check):
    """Samples are finite, vary, and span a range like the evaluation data's.

    Every scale in the program comes from the calibration samples. Samples that are constant, random, or preprocessed
    otherwise than the real inputs give a program that clips or rounds those inputs away, however well it builds.

    Calibrate on a hundred or so real samples, preprocessed exactly as the device will. A value that is not finite is
    an error, as are sounds of two rates; everything else is a warning.
    """

    name = "calibration-data"

    max_ratio: float = Field(4, gt=1)
    """How many times wider or narrower than the calibration data the evaluation data may be."""

    def run(self, evidence: Evidence) -> Iterator[Finding]:
        calibration, evaluation = evidence[CalibrationFacts], evidence.get(EvaluationFacts)
        model, spec = evidence[ExportFacts], evidence.spec
        for role, samples in (("calibration", calibration), ("evaluation", evaluation)):
            for spread in samples.inputs if samples else ():
                if spread.first_not_finite is not None:
                    yield Finding(
                        message=f'{role} sample {spread.first_not_finite} has NaN or infinity in input "{spread.name}"',
                        why="one such value leaves every later tensor without a range",
                        hint="remove the sample, or mend the preprocessing that made it",
                    )
        for method, own in ({FORWARD: evaluation} | evaluation.further).items() if evaluation else ():
            rates = calibration.further.get(method, calibration).reading.sample_rate, own.reading.sample_rate
            if all(rates) and rates[0] != rates[1]:
                yield Finding(
                    message="the calibration sounds have a rate of {:,} Hz, and the evaluation sounds {:,}".format(
                        *rates
                    ),
                    why="the model takes only one of them",
                    hint="resample one set, and state the rate with `sample_rate`",
                    method=method,
                )
        if spec.quantization and not (spec.needs_calibration or spec.data.calibration or spec.data.evaluation):
            yield Finding(
                severity="warning",
                message="there are no samples, so the program is verified on random ones",
                why="what quantizing loses on real inputs is not measured",
                hint="before you ship, give real samples: data: {evaluation: samples.npz}",
            )
        if not spec.needs_calibration or model.quantized:
            raise Skip("nothing is calibrated")
        if any(x.random for x in (calibration, *calibration.further.values())):
            yield _warning(
                "the calibration samples are random, so the scales do not fit real inputs and accuracy means nothing",
                "before you ship, give real samples: data: {calibration: samples.npz}",
            )
        for index, spread in enumerate(calibration.inputs):
            is_given = index not in model.feeds.values()
            if spread.first_not_finite is None and model.inputs[index].dtype == "float32" and is_given:
                held_out = evaluation.inputs[index] if evaluation else None
                count = calibration.further.get(model.inputs[index].method, calibration).count
                yield from self._judge(spread, count, held_out, _takes_small_values(index, evidence))

    def _judge(self, own: Spread, count: int, held_out: Spread | None, takes_small: bool) -> Iterator[Finding]:
        subject = f'input "{own.name}"'
        if own.low == own.high or not own.varies:
            what = f"is {own.low:g} throughout the" if own.low == own.high else f"is the same in all {count}"
            what = "has only one of the needed" if count == 1 and own.low != own.high else what
            yield _warning(f"{subject} {what} calibration samples", "give samples that vary as real inputs do")
        elif held_out and held_out.first_not_finite is None and self._differ(own, held_out):
            bytes_and_not = _is_bytes(own) != _is_bytes(held_out)
            yield _warning(
                f"{subject} spans {_span(own)} in the calibration data, and {_span(held_out)} in the evaluation data",
                "one set looks like 0-255 and the other like 0-1: divide by 255"
                if bytes_and_not
                else "preprocess both alike",
            )
        elif _is_bytes(own) and takes_small:
            yield _warning(
                f"{subject} spans {_span(own)}, like raw 0-255 pixels, and the model seems to take 0-1",
                "divide by 255 and normalize as in training; if 0-255 is meant, set checks: {calibration-data: off}",
            )

    def _differ(self, own: Spread, held_out: Spread) -> bool:
        width = own.high - own.low
        overhang = max(own.high, held_out.high) - min(own.low, held_out.low)
        return (
            overhang > self.max_ratio * width
            or own.std > self.max_ratio * held_out.std > 0
            or held_out.std > self.max_ratio * own.std
        )


def _takes_small_values(index: int, evidence: Evidence) -> bool:
    """By the source's own example, or else because stored bytes make a trained layer's result far too large."""
    if (peaks := evidence[ExportFacts].example_peaks) and peaks[index]:
        return peaks[index] < 8
    stored, baseline = evidence[CalibrationFacts].inputs[index].stored_dtype, evidence.get(BaselineFacts)
    return stored == "uint8" and bool(baseline and (baseline.first_layer_size or 0) > _LARGE_RESULT)


def _is_bytes(spread: Spread) -> bool:
    return spread.low >= 0 and 64 < spread.high <= 255


def _span(spread: Spread) -> str:
    return f"{spread.low:.3g} to {spread.high:.3g}"


def _warning(message: str, hint: str) -> Finding:
    return Finding(severity="warning", message=message, why="the program's scales come from these samples", hint=hint)
