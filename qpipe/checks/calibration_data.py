import math
from collections.abc import Iterator

from pydantic import Field

from qpipe.checks._base import Check, Evidence, Finding, Skip
from qpipe.errors import listing
from qpipe.facts import FORWARD, Port, columns, interface, own
from qpipe.facts.model import CalibrationFacts, EvaluationFacts, ExportFacts, SampleFacts, Spread
from qpipe.facts.numerics import BaselineFacts
from qpipe.spec.sections import DataSection

_LARGE_RESULT = 16
_FEWEST_SAMPLES, _ENOUGH_SAMPLES, _ENOUGH_VALUES = 5, 16, 100
"""Between the first two counts, it depends on how many values of the smallest input or output were seen."""
_ENOUGH_HELD_OUT = 8
_FURTHEST_PIXEL = 1024
_LEAST_CONTRAST = 0.6
"""The pixels of a whole set of pictures cover at least this share of 0 to 255."""


class CalibrationData(Check):
    """The calibration samples are finite, varied and numerous enough, and span a range like the evaluation data's.

    Every quantization scale in the program comes from the calibration samples. If they are constant, random, or
    preprocessed differently from the real inputs, the build succeeds, but the program clips real inputs or rounds them
    away.

    Calibrate on about a hundred real samples, preprocessed exactly as on the device. These are errors: NaN or infinity,
    sounds with two sample rates, tables with their columns in two orders, and values far from anything that the input's
    `mean` and `std` can give. Everything else is a warning.
    """

    name = "calibration-data"

    max_ratio: float = Field(4, gt=1)
    """The evaluation data's range may be this many times wider or narrower than the calibration data's."""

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
        for method, data in spec.datasets.items():
            if evaluation and data.calibration and data.evaluation:
                yield from _read_unlike(method, data, *(x.further.get(method, x) for x in (calibration, evaluation)))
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
        ports = interface.wanted(model, spec.ports).inputs
        for index, spread in enumerate(calibration.inputs):
            is_given = index not in model.feeds.values()
            if spread.first_not_finite is None and model.inputs[index].dtype == "float32" and is_given:
                held_out = evaluation.inputs[index] if evaluation else None
                given = calibration.further.get(model.inputs[index].method, calibration)
                takes_small = _takes_small_values(index, evidence)
                findings = list(_not_normalised(spread, ports[index], given, model))
                yield from findings or self._judge(spread, given.count, held_out, takes_small)
        for method, data in spec.datasets.items():
            if data.calibration and not data.calibration.random:
                unseen = evaluation.further.get(method, evaluation) if evaluation and _has_unseen(data) else None
                yield from _too_few(method, calibration.further.get(method, calibration), unseen, model)

    def _judge(self, spread: Spread, count: int, held_out: Spread | None, takes_small: bool) -> Iterator[Finding]:
        subject = f'input "{spread.name}"'
        if spread.low == spread.high or not spread.varies:
            what = f"is {spread.low:g} throughout the" if spread.low == spread.high else f"is the same in all {count}"
            what = "has only one of the needed" if count == 1 and spread.low != spread.high else what
            yield _warning(f"{subject} {what} calibration samples", "give samples that vary as real inputs do")
        elif held_out and held_out.first_not_finite is None and self._differ(spread, held_out):
            bytes_and_not = _is_bytes(spread) != _is_bytes(held_out)
            yield _warning(
                f"{subject} spans {_span(spread)} in the calibration data, "
                f"and {_span(held_out)} in the evaluation data",
                "one set looks like 0-255 and the other like 0-1: divide by 255"
                if bytes_and_not
                else "preprocess both alike",
            )
        elif _is_bytes(spread) and takes_small:
            yield _warning(
                f"{subject} spans {_span(spread)}, like raw 0-255 pixels, and the model seems to take 0-1",
                "divide by 255 and normalize as in training; if 0-255 is meant, set checks: {calibration-data: off}",
            )

    def _differ(self, spread: Spread, held_out: Spread) -> bool:
        width = spread.high - spread.low
        overhang = max(spread.high, held_out.high) - min(spread.low, held_out.low)
        return (
            overhang > self.max_ratio * width
            or spread.std > self.max_ratio * held_out.std > 0
            or held_out.std > self.max_ratio * spread.std
        )


def _read_unlike(
    method: str, data: DataSection, calibration: SampleFacts, evaluation: SampleFacts
) -> Iterator[Finding]:
    first, second = calibration.reading, evaluation.reading
    if first.sample_rate and second.sample_rate and first.sample_rate != second.sample_rate:
        yield Finding(
            message=f"the calibration sounds have a rate of {first.sample_rate:,} Hz, "
            f"and the evaluation sounds {second.sample_rate:,}",
            why="the model takes only one of them",
            hint="resample one set, and state the rate with `sample_rate`",
            method=method,
        )
    are_stated = all(x and x.columns for x in (data.calibration, data.evaluation))
    if not are_stated and columns.are_reordered(first.columns, second.columns):
        yield Finding(
            message=f"the calibration data has [{listing(first.columns)}], "
            f"and the evaluation data [{listing(second.columns)}]",
            why="the model takes only one of these orders",
            hint="give both the same `columns`, in the model's order",
            method=method,
        )


def _has_unseen(data: DataSection) -> bool:
    origins = [x and (x.path, x.source, x.args, x.limit) for x in (data.calibration, data.evaluation)]
    return bool(data.evaluation) and origins[0] != origins[1]


def _too_few(method: str, samples: SampleFacts, unseen: SampleFacts | None, model: ExportFacts) -> Iterator[Finding]:
    """Warns of too few samples: about 2 in n + 1 new values exceed the range of n, and only unseen samples show it."""
    count = samples.distinct or samples.count
    if unseen and (unseen.distinct or unseen.count) >= _ENOUGH_HELD_OUT:
        return
    if count < samples.count and all(x.whole_numbers for x in samples.inputs):
        return  # flags and one-hot codes have only so many values
    if count == 1 and any(port.dtype == "float32" for port in own(model.inputs, method)):
        return  # reported as samples that do not vary
    smallest = min(math.prod(port.shape) for port in own([*model.inputs, *model.outputs], method))
    if count < _FEWEST_SAMPLES or (count < _ENOUGH_SAMPLES and count * smallest < _ENOUGH_VALUES):
        yield _warning(
            f"the calibration data has only {count} different sample{'s' * (count > 1)}, "
            f"and {'too few' if unseen else 'no'} others show whether new inputs fit its ranges",
            "give a hundred or so, and other samples under data.evaluation",
        ).model_copy(update={"method": method})


def _not_normalised(spread: Spread, port: Port, samples: SampleFacts, model: ExportFacts) -> Iterator[Finding]:
    """Checks that the samples are pixels normalised by the mean and std of the input or of a pretrained model."""
    known = port if port.mean else model.preprocess if port.method == FORWARD else None
    if not (known and known.mean and known.std) or samples.random or samples.reading.kind == "pictures":
        return
    if spread.stored_dtype.startswith(("int", "uint")) and port.mean:
        return  # integers are read as pixels
    pixels = [(x * std + mean) * 255 for x in (spread.low, spread.high) for mean in known.mean for std in known.std]
    low, high = min(pixels), max(pixels)
    message = (
        f'input "{spread.name}" spans {_span(spread)} in the calibration data, '
        f"which with its mean and std stands for the pixels {low:.0f} to {high:.0f}"
    )
    hint = "give samples as the model takes them, which is (pixels / 255 - mean) / std, or give pictures"
    if port.mean and max(abs(low - 127.5), abs(high - 127.5)) > _FURTHEST_PIXEL:
        yield Finding(message=message, why="the program takes pixels from 0 to 255", hint=hint)
    elif high - low < _LEAST_CONTRAST * 255:
        yield _warning(message, hint)


def _takes_small_values(index: int, evidence: Evidence) -> bool:
    """Guesses from the model's own example, or else from whether stored bytes blow up the first layer's result."""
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
