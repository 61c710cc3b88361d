"""Notes what a program spends at its inputs and outputs that `interface` would save."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import yaml

from qpipe.checks import Evidence
from qpipe.errors import listing
from qpipe.facts import Port, lifetimes, work
from qpipe.facts.model import LowerFacts
from qpipe.facts.operators import plain_name
from qpipe.facts.program import Instruction, ProgramFacts, Tensor
from qpipe.report.documents import Note

_NOTICEABLE = 0.1
_IN_ANY_ORDER = ("pad", "bitwise_xor", "to_dim_order")


@dataclass(frozen=True)
class _Edge:
    side: str
    port: Port
    path: list[tuple[Instruction, Tensor]]
    """The calls run from the port inwards, up to the first that may need an order, each with its outer tensor."""


@dataclass
class _Saving:
    edges: list[_Edge] = field(default_factory=list)
    calls: list[tuple[Instruction, Tensor]] = field(default_factory=list)
    """These CPU kernels would go, and their tensors with them."""
    cycles: int = 0
    scratch_bytes: int = 0


def notes(evidence: Evidence) -> Iterator[Note]:
    program, lowered = evidence.get(ProgramFacts), evidence.get(LowerFacts)
    if not (program and lowered) or program.main.branches:
        return
    edges = [
        _Edge(side, port, list(_path(program, tensor, side)))
        for side, ports, tensors in (
            ("inputs", lowered.inputs, program.main.inputs),
            ("outputs", lowered.outputs, program.main.outputs),
        )
        for port, tensor in zip(ports, tensors, strict=False)
    ]
    for verb, saving, setting in (
        ("converting", _conversions(edges), {"dtype": "int16" if evidence.spec.schemes == {"a16w8"} else "int8"}),
        ("transposing", _transposes(edges, program), {"layout": "channels-last"}),
    ):
        is_possible = saving.edges and setting.get("dtype", "float") in evidence.target.kind.io
        if is_possible and (cost := _cost(saving, program)):
            names = listing(f'"{edge.port.name}"' for edge in saving.edges)
            yield Note(message=f"{verb} {names} takes {cost}", yaml=_yaml(saving.edges, setting))


def _path(program: ProgramFacts, tensor: Tensor, side: str) -> Iterator[tuple[Instruction, Tensor]]:
    while True:
        calls = [x for x in program.main.instructions if any(y.base == tensor.base for y in _outer(x, side))]
        if len(calls) != 1:
            return
        yield calls[0], tensor
        if not (calls[0].converts or plain_name(calls[0].name) in _IN_ANY_ORDER):
            return
        tensor = calls[0].writes[-1] if side == "inputs" else calls[0].reads[0]


def _outer(call: Instruction, side: str) -> list[Tensor]:
    return call.reads if side == "inputs" else call.writes


def _conversions(edges: list[_Edge]) -> _Saving:
    saving = _Saving()
    for edge in edges:
        if edge.path and edge.path[0][0].converts and edge.port.dtype == "float32":
            saving.edges.append(edge)
            saving.calls.append(edge.path[0])
    return saving


def _transposes(edges: list[_Edge], program: ProgramFacts) -> _Saving:
    saving, counted = _Saving(), set[int]()
    for edge in (edge for edge in edges if edge.path and not edge.port.layout and len(edge.port.shape) > 2):
        (call, tensor), rank = edge.path[-1], len(edge.port.shape)
        order = [0, *range(2, rank), 1] if edge.side == "inputs" else [0, rank - 1, *range(1, rank - 1)]
        if call.delegate is None:
            if call.options.get("perm") == order:
                saving.edges.append(edge)
                saving.calls.append((call, tensor))
        elif known := program.main.delegates[call.delegate].transposes:
            position = [x.base for x in _outer(call, edge.side)].index(tensor.base)
            if position in getattr(known, edge.side):
                saving.edges.append(edge)
                if call.index not in counted:
                    counted.add(call.index)
                    saving.cycles += known.cycles
                    saving.scratch_bytes = max(saving.scratch_bytes, known.ram_bytes)
    return saving


def _cost(saving: _Saving, program: ProgramFacts) -> str:
    """Describes the cost, or is empty if it is small. The CPU is assumed to need one cycle for each byte."""
    lives, gone = lifetimes.lives(program.main), {tensor.base for _, tensor in saving.calls}
    arena = lifetimes.peak(lives) - lifetimes.peak(life for life in lives if life.tensor.base not in gone)
    if program.overlay:
        arena = min(arena, max(program.arena_bytes - program.scratch_bytes, 0))
    touched = sum(tensor.bytes for _, tensor in saving.calls)
    if program.npu_cycles:
        shares = {
            "the NPU's cycles": saving.cycles / program.npu_cycles,
            "the cycles": touched / (touched + program.npu_cycles),
        }
    elif not program.delegates and work.macs(program):
        uncounted = sum(tensor.bytes for call, tensor in saving.calls if not work.copied_by(call))
        weight = work.MACS_PER_COPIED_BYTE
        shares = {"the work": weight * touched / (work.cost(program) + weight * uncounted)}
    else:
        shares = {}
    shares["the tensors' RAM"] = (arena + saving.scratch_bytes) / max(program.ram_bytes, 1)
    parts = [f"about {share:.0%} of {what}" for what, share in shares.items() if share > _NOTICEABLE]
    return " and ".join(parts)


def _yaml(edges: list[_Edge], setting: dict[str, str]) -> str:
    sides = {edge.side: {x.port.name: dict(setting) for x in edges if x.side == edge.side} for edge in edges}
    flow = yaml.safe_dump(sides, default_flow_style=True, sort_keys=False, allow_unicode=True, width=1 << 20)
    return f"interface: {flow.strip()}"
