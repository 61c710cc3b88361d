"""Ranks the layers for `qpipe trace`, and suggests an override to try."""

import textwrap
from collections.abc import Iterable
from typing import Any

from rich.text import Text

from qpipe.checks import Finding, is_about_precision
from qpipe.errors import listing
from qpipe.facts import Origin
from qpipe.facts.numerics import Layer, TraceFacts
from qpipe.facts.operators import DATA_MOVEMENT
from qpipe.report.views import arena, overrides, terminal
from qpipe.spec.sections import Spec

PLACES = {
    "input": "input",
    "npu": "NPU",
    "delegate": "delegate",
    "cpu-int": "CPU, integer",
    "cpu-float": "CPU, float",
    "free": "folded away",
}
_WORST = 3
_NEGLIGIBLE_DB = 20
"""A layer whose error lies so far under the worst one's gets no override."""


def _shares_its_scale(layer: Layer) -> bool:
    only_moves = all(origin.op in DATA_MOVEMENT for origin in layer.members)
    return only_moves or layer.members[0].op in ("relu", "hardtanh", "clamp", "max_pool2d")


def worst(trace: TraceFacts) -> list[Layer]:
    """Lists the worst layers, without those that only pass one tensor on and so repeat another layer's error."""
    measured = [x for x in trace.layers if x.alone_db is not None and not (_shares_its_scale(x) and len(x.inputs) == 1)]
    return sorted(measured, key=lambda layer: layer.alone_db or 0)[:_WORST]


def suggestion(trace: TraceFacts, spec: Spec, findings: Iterable[Finding]) -> list[dict[str, Any]]:
    """Suggests overrides for the worst layers, with the strongest last, so that they win. A healthy build gets none."""
    if not (spec.quantization and any(map(is_about_precision, findings))):
        return []
    ranked = worst(trace)
    blamed = [x for x in ranked if (x.alone_db or 0) <= (ranked[0].alone_db or 0) + _NEGLIGIBLE_DB]
    rules = [rule for layer in blamed for rule in _remedy(layer, trace, spec)]
    given = [rule.model_dump(exclude_none=True) for rule in spec.quantization.overrides]
    distinct = [rule for index, rule in enumerate(rules) if rule not in (*rules[:index], *given)]
    return sorted(distinct, key=lambda rule: (rule.get("scheme") == "float", rule.get("weight_bits") == 8))


def _remedy(layer: Layer, trace: TraceFacts, spec: Spec) -> list[dict[str, Any]]:
    """Gives the cheapest settings that the layer does not have yet."""
    around = [(x, x.choice.scheme, x.weight_bits or 8) for x in _with_readers(layer, trace) if x.choice]
    changes: list[tuple[Layer, dict[str, Any]]] = []
    if layer.choice and layer.weights_db is not None and layer.weights_db < (layer.alone_db or 0) + 3:
        if not layer.choice.per_channel:
            return [_rule(layer.members[0], trace) | {"per_channel": True}]
        if (layer.weight_bits or 8) < 8:
            return [_rule(layer.members[0], trace) | {"weight_bits": 8}]
    elif "a16w8" in spec.target.kind.schemes:
        narrow = [(x, bits) for x, scheme, bits in around if scheme != "a16w8"]
        changes = [(x, {"scheme": "a16w8"} | ({"weight_bits": bits} if bits < 8 else {})) for x, bits in narrow]
    changes = changes or [(x, {"scheme": "float"}) for x, _, _ in around]
    return [_rule(origin, trace) | change for other, change in changes for origin in other.members]


def _with_readers(layer: Layer, trace: TraceFacts) -> list[Layer]:
    """Returns a layer and the layers that read it, which would otherwise round its result to 8 bits again."""
    chosen, passing = [layer], {layer.id}
    for other in trace.layers:
        if passing.intersection(other.inputs):
            chosen.append(other)
            if _shares_its_scale(other):
                passing.add(other.id)
    return chosen


def _rule(origin: Origin, trace: TraceFacts) -> dict[str, Any]:
    """Selects a whole module if it has no modules inside it, and otherwise only this operator within it."""
    modules = (other.module for layer in trace.layers for other in layer.members)
    if origin.module and not any(module.startswith(f"{origin.module}.") for module in modules):
        return {"module": origin.module}
    return ({"module": origin.module} if origin.module else {}) | {"op": origin.op}


def document(trace: TraceFacts, rules: list[dict[str, Any]]) -> dict[str, Any]:
    def entry(layer: Layer) -> dict[str, Any]:
        derived = {"name": layer.label, "module": layer.members[0].module, "op": layer.operators, "id": layer.id}
        return derived | layer.model_dump()

    return {
        "format": 1,
        "samples": trace.samples,
        "layers": list(map(entry, trace.layers)),
        "worst": list(map(entry, worst(trace))),
        "arena": trace.arena,
        "overrides": rules,
        "divergence": trace.divergence and {"where": trace.divergence, "origins": trace.diverging},
    }


COSTS = {
    "flash_bytes": "weights",
    "ram_bytes": "arena",
    "instructions": "instructions",
    "cycles": "cycles",
    "latency_ms": "ms",
}


def costs(trace: TraceFacts) -> dict[str, str]:
    """Gives the titles of the figures that any layer has, by their fields."""
    return {key: title for key, title in COSTS.items() if key == "cycles" or any(getattr(x, key) for x in trace.layers)}


def estimated(trace: TraceFacts) -> str:
    return "cycles and times are estimates from the instructions" if trace.arena else "cycles are Vela's estimate"


def render(trace: TraceFacts, rules: list[dict[str, Any]]) -> Text:
    figures = costs(trace)
    rows = [
        (
            *(layer.label, layer.operators, PLACES[layer.runs_on]),
            *(terminal.decibels(layer.accumulated_db), terminal.decibels(layer.alone_db)),
            "-" if layer.saturation is None else f"{layer.saturation:.1%}",
            *(terminal.number(getattr(layer, key)) or "-" for key in figures),
        )
        for layer in trace.layers
    ]
    header = "layer", "operators", "runs on", "accumulated", "alone", "clipped", *figures.values()
    text = terminal.table([header, *rows], header=True)
    text.append(f"\n\nSQNR by PyTorch on {terminal.plural(trace.samples, 'sample')}; {estimated(trace)}.")
    if trace.arena:
        size = terminal.size(arena.extent(trace.arena)[1])
        text.append(f"\n\nThe arena of {size}, call by call; # is being written, and = is still needed:\n", "bold")
        text.append(terminal.table(arena.rows(trace.arena), indent="  "))
    if trace.divergence:
        covers = listing(f"{origin.op} at {origin}" for origin in trace.diverging)
        text.append(f"\n\nThe program first diverges from the quantized graph in {trace.divergence}", "bold red")
        text.append(f", which computes {covers}.")
    if ranked := worst(trace):
        text.append("\n\nWorst layers, by the SQNR of the outputs when only that layer is quantized:\n", "bold")
        text.append(
            terminal.table(((x.label, x.operators, terminal.decibels(x.alone_db)) for x in ranked), indent="  ")
        )
    if rules:
        text.append("\n\nAn override to try:\n", "bold")
        text.append(textwrap.indent(overrides.block(rules), "  "))
    return text
