"""Suggests what to try when quantization loses too much, depending on whether weights or activations are to blame."""

from qpipe.checks._base import Evidence
from qpipe.facts.numerics import MeasureFacts
from qpipe.facts.precision import PrecisionFacts, RecoveryFacts

_TRACE = "find the worst layers with `qpipe trace`"


def more_precision(evidence: Evidence) -> str:
    quantizer, measured = evidence.spec.quantization, evidence[MeasureFacts]
    if (search := evidence.get(PrecisionFacts)) and search.too_large and search.too_large != search.best:
        size = search.too_large.pte_bytes
        return f"nothing within the budget is more accurate, and the nearest miss beyond it takes {size:,} bytes"
    if not quantizer or measured.weights_share is None:
        return _TRACE
    are_weights = measured.weights_share >= 0.5
    cause = f"most of the error comes from the {'weights' if are_weights else 'activations'}"
    setting = _finer_weights(evidence) if are_weights else wider_activations(evidence)
    if not setting or (search and search.attempts):
        return f"{cause}: {_TRACE}, and keep them in float"
    auto = ", or `scheme: auto`" if evidence.target.kind.has_precisions else ""
    return f"{cause}: try {setting}{auto}, or {_TRACE}"


def wider_activations(evidence: Evidence) -> str | None:
    quantizer = evidence.spec.quantization
    if quantizer and quantizer.scheme != "dynamic" and "dynamic" in evidence.target.kind.schemes:
        return "quantizer: {scheme: dynamic}"
    if not quantizer or quantizer.scheme in ("a16w8", "auto") or "a16w8" not in evidence.target.kind.schemes:
        return None
    return "quantizer: {scheme: a16w8" + (f", weight_bits: {quantizer.bits}}}" if quantizer.bits < 8 else "}")


def _finer_weights(evidence: Evidence) -> str | None:
    quantizer, recovery = evidence.spec.quantization, evidence.get(RecoveryFacts)
    assert quantizer
    if not recovery or not recovery.recovered:
        return "quantizer: {recover: on}"
    if quantizer.bits < 8:
        return f"quantizer: {{weight_bits: {8 if quantizer.scheme == 'dynamic' else min(quantizer.bits + 2, 8)}}}"
    if min(quantizer.all_bits) < 8:
        return "more `weight_bits` in the overrides"
    return "`per_channel: true`" if quantizer.is_per_tensor else None
