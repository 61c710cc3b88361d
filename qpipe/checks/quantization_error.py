import math
from collections.abc import Iterator

from pydantic import PositiveInt

from qpipe.checks._advice import more_precision, wider_activations, wider_ranges, with_losses
from qpipe.checks._base import Check, Evidence, Finding, Skip
from qpipe.checks.accuracy import Accuracy
from qpipe.checks.float_model import is_chance
from qpipe.facts import Origin, Port, interface
from qpipe.facts.model import ExportFacts
from qpipe.facts.numerics import BaselineFacts, MeasureFacts, OutputError, RunFacts, Stretch
from qpipe.facts.precision import RecoveryFacts

_FEWEST_STEPS = 8
_FEWEST_LOST, _FEWEST_OUTLIERS = 4, 3
_LOST_SHARE, _LOST_SHARE_OF_FEW, _FEW_ELEMENTS = 0.1, 0.25, 4
"""An output of very few elements is often near zero by chance, so more of its samples have to be lost."""
_HALF = 0.5
_OFFSET_DB = 3
"""An offset is named as the cause if it raises the SQNR by this much."""
_APART_DB = 10
"""A column is reported separately only if its SQNR is this far below that of its whole output."""
_MANY_CLASSES = 32
_WRONG_DETECTIONS = {"warning": 0.02, "error": 0.1}
_OWN_OUTPUT = "return it as an output of its own"


class QuantizationError(Check):
    """The quantized graph is close to the float one: in each output, and in its parts, columns, samples and classes.

    The measure is the signal-to-quantization-noise ratio (SQNR): at 20 dB the error is a tenth of the signal. The
    largest values dominate the SQNR of a whole output, so each of these is judged separately.

    | What | Measure | Finding |
    |---|---|---|
    | An output | SQNR without its mean, unless it is probabilities | `warning_db` and `error_db` are the limits |
    | A concatenated part | Plain SQNR | The same limits as for an output |
    | A column | SQNR without the column's mean | An error if under `error_db` and 10 dB under its output |
    | The samples | The share whose error is half their size or more | A warning from a tenth, an error from a half |
    | The outlying samples | The same share, with the output's mean removed | An error from a half |
    | A class | How often it is still chosen where the float model clearly chooses it | An error from a loss of a half |
    | Detections | The share that is wrong beyond near ties | A warning from 2%, an error from 10% |

    For an index, or one row of more than 32 scores, the warning goes by the plain SQNR, with the mean left in.

    Except for a part or a class, an error becomes a warning if the `accuracy` check's limit is met and that is
    meaningful: there are `min_samples` labelled samples or more, the float model beats chance, and accuracy depends on
    that output. Indices, masks and detections are judged by the scores that they are chosen from, and by class.

    A model with state is also judged on the ends of its sequences alone. Without evaluation data, weights that
    `quantizer.recover` has fitted are also judged on the calibration samples that the fit left out.

    A finding names the layers that lose the most, and why: their weights, channels of unlike sizes under one scale, a
    few outliers, a variance or power that rounds to 0, or values that calibration did not see.

    For a float output, the fix `output-scales` removes an offset and gives columns their own scales. An integer output
    has one scale, so return tensors of very different ranges as separate outputs.
    """

    name = "quantization-error"

    warning_db: float = 20
    """An SQNR under this is a warning."""
    error_db: float = 10
    """An SQNR under this is an error."""
    min_samples: PositiveInt = 50
    """Good accuracy turns an error into a warning only with at least this many labelled samples."""

    @property
    def least_db(self) -> float | None:
        """Returns the lowest SQNR at which the check reports nothing."""
        return None if self.severity == "off" else self.warning_db

    def spared_db(self, output: OutputError, port: Port) -> float:
        """Returns how much less than `least_db` an output needs about its mean, because logits may share an offset."""
        return min(output.offset_db, max(self.warning_db - self.error_db, 0)) if _has_logits(output, port) else 0

    def run(self, evidence: Evidence) -> Iterator[Finding]:
        if not evidence.spec.quantization:
            raise Skip("nothing is quantized")
        if evidence[ExportFacts].quantized:
            raise Skip("the model came quantized, so there is no float one to compare with")
        measured, shipped = evidence[MeasureFacts], evidence.get(RunFacts)
        wider = f", or try {setting}" if (setting := wider_activations(evidence)) else ""
        recovery = evidence.get(RecoveryFacts)
        # Recovered weights look too good on the samples that they were fitted to.
        unfitted = recovery.fidelity if recovery and recovery.layers and not measured.held_out else None
        for index, output in enumerate(measured.outputs):
            sqnr = output.judged_db
            run = shipped.outputs[index] if shipped and shipped.outputs and not output.is_choice else None
            if run and run.worst.steps <= run.worst.rounding:  # rounding in the kernels is part of quantizing
                sqnr = min(sqnr, run.float_sqnr_db - output.offset_db)
            if unfitted:
                sqnr = min(sqnr, unfitted.outputs_db[index])
            excused = self._accuracy_excuses(index, evidence)
            findings = [self._of_whole(index, output, sqnr, excused, evidence)]
            if sqnr >= self.error_db:  # or else all is lost, and not for the sake of one part
                findings += (
                    self._of_parts(index, output, evidence),
                    self._of_column(index, output, excused, evidence),
                    _of_outliers(output, excused, evidence),
                    _of_quiet_samples(output, measured.samples, excused, wider) if sqnr >= self.warning_db else None,
                    _of_classes(index, output, evidence),
                    _of_detections(index, output, evidence),
                )
            # They mostly have one cause, so the first of the most severe stands for them all.
            if found := min(filter(None, findings), key=lambda x: x.severity != "error", default=None):
                yield with_losses(found, evidence, index)
        if shipped and all(x.float_sqnr_db >= self.warning_db for x in shipped.outputs if not x.is_choice):
            yield from (with_losses(x, evidence, None) for x in self._drift(shipped.growth, wider))

    def _of_whole(
        self, index: int, output: OutputError, sqnr: float, excused: bool, evidence: Evidence
    ) -> Finding | None:
        # A classifier's logits may share any offset, so there it is no sign of trouble until the error is large.
        is_spared = _has_logits(output, evidence[ExportFacts].outputs[index]) and sqnr >= self.error_db
        if sqnr + (output.offset_db if is_spared else 0) >= self.warning_db:
            return None
        name, has_offset = f'output "{output.name}"', output.offset_db >= _OFFSET_DB
        subject = f"what {name} is chosen from" if output.is_choice else f"quantized {name}"
        hint = more_precision(evidence, index)
        if has_offset and output.sqnr_db >= self.warning_db:
            advice = _own_scales(index, "take the offset out of the model, and add it in firmware", evidence)
            hint = f"its codes are spent on an offset: {advice}"
        return self._finding(subject, sqnr, hint, excused=excused, about_mean=has_offset)

    def _of_parts(self, index: int, output: OutputError, evidence: Evidence) -> Finding | None:
        if not (lost := sorted((x for x in output.parts if x.sqnr_db < self.warning_db), key=lambda x: x.sqnr_db)):
            return None
        others = f", the worst of {len(lost)}," if len(lost) > 1 else ""
        hint = f"it shares one scale with larger values: {_own_scales(index, _OWN_OUTPUT, evidence)}"
        return self._finding(f"the part {output.name}{lost[0].where}{others}", lost[0].sqnr_db, hint, lost[0].origin)

    def _of_column(self, index: int, output: OutputError, excused: bool, evidence: Evidence) -> Finding | None:
        if not (column := output.column) or column.sqnr_db >= min(self.error_db, output.judged_db - _APART_DB):
            return None
        subject = f"the column {output.name}{column.where}"
        hint = f"it varies too little for its scale: {_own_scales(index, f'{_OWN_OUTPUT}, with no offset', evidence)}"
        return self._finding(subject, column.sqnr_db, hint, excused=excused, about_mean=True)

    def _drift(self, growth: list[Stretch], wider: str) -> Iterator[Finding]:
        """Checks the end of the sequences, unless it is so short that its SQNR is too noisy."""
        late = [x for x in growth[1:] if x.last - x.first >= _FEWEST_STEPS]
        if late and late[-1].sqnr_db < min(self.warning_db, growth[0].sqnr_db):
            subject = f"in steps {late[-1].first:,} to {late[-1].last:,} of a sequence, the program"
            yield self._finding(subject, late[-1].sqnr_db, f"its state gathers error: reset it more often{wider}")

    def _finding(
        self,
        subject: str,
        sqnr: float,
        hint: str,
        origin: Origin | None = None,
        *,
        excused: bool = False,
        about_mean: bool = False,
    ) -> Finding:
        about, size = (", about its mean", "what it varies by") if about_mean else ("", "its size")
        return Finding(
            severity="error" if sqnr < self.error_db and not excused else "warning",
            message=f"{subject} is only {sqnr:.1f} dB from the float model{about}",
            why=f"its error is {min(10 ** (-sqnr / 20), 99):.0%} of {size}",
            hint=hint,
            origin=origin,
        )

    def _accuracy_excuses(self, output: int, evidence: Evidence) -> bool:
        model, measured, options = evidence[BaselineFacts], evidence[MeasureFacts], evidence.spec.checks.get("accuracy")
        accuracy = Accuracy.model_validate(options.model_dump() if options else {})
        if not model.score or model.samples < self.min_samples or is_chance(model.score, model.samples):
            return False
        if output >= len(model.score.without):  # it is another method's, of which the score says nothing
            return False
        is_measured = not accuracy.holds(measured, model.score.without[output])
        return is_measured and accuracy.holds(measured, measured.quantized_score)


def _has_logits(output: OutputError, port: Port) -> bool:
    """Tells whether an output is one long row of scores, or an index that is chosen from scores."""
    if output.is_choice:
        return port.dtype == "int64"
    return math.prod(port.shape) == max(port.shape, default=1) > _MANY_CLASSES


def _own_scales(output: int, by_hand: str, evidence: Evidence) -> str:
    """Suggests how part of an output can get finer quantization steps."""
    model, spec = evidence[ExportFacts], evidence.spec
    is_coded = interface.wanted(model, spec.ports, spec.io).outputs[output].dtype != model.outputs[output].dtype
    if not is_coded and (fix := evidence.fix_hint("output-scales")):
        return fix
    wider = f", or try {setting}" if (setting := wider_activations(evidence)) else ""
    return ("make the output float, or " if is_coded else "") + by_hand + wider


def _of_outliers(output: OutputError, excused: bool, evidence: Evidence) -> Finding | None:
    if not (samples := output.samples) or samples.lost_outliers < max(_FEWEST_OUTLIERS, _HALF * samples.outliers):
        return None
    lost = f"{samples.lost_outliers:,} of the {samples.outliers:,} samples in which it is furthest from its mean"
    return Finding(
        severity="warning" if excused else "error",
        message=f'quantized output "{output.name}" is lost in {lost}',
        why="their error is half that distance or more, and an average over all samples hides it",
        hint=wider_ranges(evidence, "add such samples to the calibration data"),
    )


def _of_quiet_samples(output: OutputError, count: int, excused: bool, wider: str) -> Finding | None:
    if not (samples := output.samples):
        return None
    least = _LOST_SHARE if samples.elements >= _FEW_ELEMENTS else _LOST_SHARE_OF_FEW
    if samples.lost < max(_FEWEST_LOST, least * count):
        return None
    return Finding(
        severity="error" if samples.lost >= _HALF * count and not excused else "warning",
        message=f'quantized output "{output.name}" is lost in {samples.lost:,} quiet samples of {count:,}',
        why="their error is half their size or more, since the loud samples set the scales",
        hint=f"bring the samples to one level before the model{wider}",
    )


def _of_detections(index: int, output: OutputError, evidence: Evidence) -> Finding | None:
    if not (found := output.detections):
        return None
    if not (found.detections or found.faults):
        return Finding(
            severity="warning",
            message=f'the float model has no detection in "{output.name}" for any sample',
            why="only the scores that detections would be chosen from can be compared",
            hint="evaluate on samples that show what it detects",
        )
    if (share := found.faults / max(found.detections, 1)) < _WRONG_DETECTIONS["warning"]:
        return None
    return Finding(
        severity="error" if share >= _WRONG_DETECTIONS["error"] else "warning",
        message=f'quantized output "{output.name}" gets {found.faults:,} of {found.detections:,} detections wrong',
        why=f"no near tie explains that; the first is {found.first_fault}",
        hint=more_precision(evidence, index),
    )


def _of_classes(index: int, output: OutputError, evidence: Evidence) -> Finding | None:
    """Reports a class that the float model chooses and the quantized one loses. With labels, `accuracy` does that."""
    is_labelled = index == 0 and evidence[MeasureFacts].metric == "top1"
    if is_labelled or not output.lost_classes or (lost := output.lost_classes[0]).drop < _HALF:
        return None
    is_mask = evidence[ExportFacts].outputs[index].dtype == "bool"
    subject = str(bool(lost.label)).lower() if is_mask else f"class {lost.label}"
    return Finding(
        message=f'quantized output "{output.name}" gives {subject} in {lost.found:,} of the {lost.in_float:,} '
        "cases where the float model does",
        why="rounding does not explain that, and an average over all samples hides it",
        hint=f"add such samples to the calibration data; if it has some, {more_precision(evidence, index)}",
    )
