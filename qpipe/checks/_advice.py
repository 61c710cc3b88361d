"""Says which layers lose most when quantization loses too much, and suggests what the spec does not have yet."""

from qpipe.checks._base import Detail, Evidence, Finding
from qpipe.facts.diagnosis import Loss, LossFacts
from qpipe.facts.numerics import MeasureFacts
from qpipe.facts.precision import PrecisionFacts, RecoveryFacts

_TRACE = "see the overrides that `qpipe trace` suggests"
_SHOWN = 3
_NOTICEABLE, _MAIN = 0.1, 0.5
"""A layer is named beside the worst with the first share of that one's error, and decides the hint with the second."""
_IN_THE_MODEL = {
    "zeros": "give that variance or power a larger epsilon, or keep those layers in float",
    "shared": "bring the values that share its scale to one size",
    "offset": "take the offset out before that layer",
}


def with_losses(finding: Finding, evidence: Evidence, output: int | None) -> Finding:
    """Adds the layers that lose most of one output, or of any."""
    if not (worst := _worst(evidence, output)):
        return finding
    # A lowering makes several tensors of one layer, and they mostly share their cause.
    distinct = {(loss.origin or loss.what, loss.cause): (loss, share) for loss, share in reversed(worst)}
    details = [
        Detail(message=f"rounding {loss.what} makes {min(share, 1):.0%} of the error: {loss.why}", origin=loss.origin)
        for loss, share in sorted(distinct.values(), key=worst.index)[:_SHOWN]
        if share >= _NOTICEABLE * min(worst[0][1], 1)
    ]
    return finding.model_copy(update={"details": details})


def _worst(evidence: Evidence, output: int | None) -> list[tuple[Loss, float]]:
    return found.worst(output) if (found := evidence.get(LossFacts)) else []


def more_precision(evidence: Evidence, output: int | None = None) -> str:
    quantizer, measured = evidence.spec.quantization, evidence[MeasureFacts]
    if (search := evidence.get(PrecisionFacts)) and search.too_large and search.too_large != search.best:
        size = search.too_large.pte_bytes
        return f"nothing within the budget is more accurate, and the nearest miss beyond it takes {size:,} bytes"
    if not quantizer:
        return "`qpipe trace` shows where the program differs from the model"
    cause = next((loss.cause for loss, share in _worst(evidence, output) if share >= _MAIN), None)
    if cause in ("unseen", "trimmed"):
        more = "add such samples to the calibration data"
        return wider_ranges(evidence, more) if cause == "trimmed" else more
    if cause is None and measured.weights_share is None:
        return _TRACE
    are_weights = cause == "weights" if cause else (measured.weights_share or 0) >= _MAIN
    setting = _finer_weights(evidence) if are_weights else wider_activations(evidence)
    can_search = evidence.target.kind.has_precisions and quantizer.scheme != "auto" and not search
    steps = [f"try {setting}" + (", or `scheme: auto`" if can_search else "")] if setting else []
    steps += [_IN_THE_MODEL.get(cause or "", _TRACE)]
    return f"most of the error comes from the {'weights' if are_weights else 'activations'}: {', or '.join(steps)}"


def wider_ranges(evidence: Evidence, samples: str) -> str:
    """Adds to a hint about the calibration samples the observer that trims nothing."""
    quantizer = evidence.spec.quantization
    return samples + (", or try quantizer: {observer: minmax}" if quantizer and quantizer.observer != "minmax" else "")


def wider_activations(evidence: Evidence) -> str | None:
    quantizer, schemes = evidence.spec.quantization, evidence.target.kind.schemes
    if quantizer and quantizer.scheme != "dynamic" and "dynamic" in schemes:
        return "quantizer: {scheme: dynamic}"
    # A search has tried 16 bits already.
    if not quantizer or quantizer.scheme in ("a16w8", "auto") or "a16w8" not in schemes or evidence.get(PrecisionFacts):
        return None
    return "quantizer: {scheme: a16w8" + (f", weight_bits: {quantizer.bits}}}" if quantizer.bits < 8 else "}")


def _finer_weights(evidence: Evidence) -> str | None:
    quantizer, recovery = evidence.spec.quantization, evidence.get(RecoveryFacts)
    assert quantizer
    if not (recovery and recovery.recovered) and evidence.spec.recover != "on":
        return "quantizer: {recover: on}"
    if quantizer.bits < 8:
        return f"quantizer: {{weight_bits: {8 if quantizer.scheme == 'dynamic' else min(quantizer.bits + 2, 8)}}}"
    if min(quantizer.all_bits) < 8:
        return "more `weight_bits` in the overrides"
    if not quantizer.per_channel:
        return "`per_channel: true`"
    return "a scale for each channel in the overrides too" if quantizer.is_per_tensor else None
