"""Attributes the calls of a standalone program to the model's layers."""

from collections.abc import Iterator, Sequence

from qpipe.facts import lifetimes
from qpipe.facts.numerics import Layer, Residence
from qpipe.facts.program import ProgramFacts


def by_layer(program: ProgramFacts, layers: Sequence[Layer]) -> dict[str, dict[str, int | None]]:
    """Gives the figures of each layer that has a call of its own, by its id. A fused call counts for its main layer."""
    owners = {origin.node: layer.id for layer in layers for origin in layer.members}
    found: dict[str, dict[str, int]] = {}
    for method in program.methods:
        lives = lifetimes.lives(method)
        latest = next((layer.id for layer in layers if layer.members[0].method == method.name), None)
        for call in method.instructions:
            if not (call.kernel and call.kernel.cost) or call.delegate is not None:
                continue
            ram = lifetimes.covered(
                (program.offset(x.tensor), x.tensor.bytes) for x in lives if x.start <= call.index <= x.end
            )
            for part in call.kernel.parts:
                if latest := next((owners[x.node] for x in part.origins if x.node in owners), latest):
                    figures = found.setdefault(
                        latest, dict.fromkeys(("instructions", "cycles", "flash_bytes", "ram_bytes"), 0)
                    )
                    figures["instructions"] += round(part.share * call.kernel.cost.instructions)
                    figures["cycles"] += round(part.share * call.kernel.cost.cycles)
                    figures["flash_bytes"] += part.weight_bytes
                    figures["ram_bytes"] = max(figures["ram_bytes"], ram)
    return {id: dict(figures) for id, figures in found.items()}


def residences(program: ProgramFacts) -> Iterator[Residence]:
    for method in program.methods:
        for life in lifetimes.lives(method):
            origins = life.writer.kernel.origins if life.writer and life.writer.kernel else []
            yield Residence(
                method=method.name,
                layer=origins[0].module or origins[0].op if origins else life.label,
                offset=program.offset(life.tensor),
                bytes=life.tensor.bytes,
                first=max(life.start, 0),
                last=max(min(life.end, len(method.instructions) - 1), 0),
            )
