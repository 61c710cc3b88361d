"""Estimates cycles from the instructions that ran, for memory without wait states."""

from dataclasses import dataclass, replace

from qpipe.worker.backends.standalone.device import thumb
from qpipe.worker.backends.standalone.device.emulator import CallProfile
from qpipe.worker.backends.standalone.device.linking import Segment
from qpipe.worker.backends.standalone.device.thumb import Decoded, InstructionClass

_C = InstructionClass
_OF_VECTORS = (_C.VECTOR, _C.VECTOR_MEMORY)


@dataclass(frozen=True)
class CycleCosts:
    """Holds a core's cycles for each class of instruction. The manual's table is checked against these."""

    simple: float = 1
    multiply: float = 1
    multiply_add: float = 1
    long_multiply: float = 1
    divide: float = 7
    load: float = 2
    further_load: float = 1
    """A load takes this if it follows another."""
    store: float = 1
    word: float = 1
    """A load or store of several words takes one cycle, and this for each."""
    branch: float = 2
    """This is for one that is taken."""
    float_divide: float = 14


_M0 = CycleCosts(further_load=2, store=2, branch=3)
_M4 = CycleCosts(branch=3)
_M33 = CycleCosts(load=1)
_DUAL_ISSUE = CycleCosts(simple=0.6, load=0.75, further_load=0.75, word=0.5, branch=1, float_divide=16)
COSTS = {
    "cortex-m0": _M0,
    "cortex-m0plus": replace(_M0, branch=2),
    "cortex-m23": replace(_M0, branch=2, divide=17),
    "cortex-m3": replace(_M4, multiply_add=2, long_multiply=5),
    "cortex-m4": _M4,
    "cortex-m7": _DUAL_ISSUE,
    "cortex-m33": _M33,
    "cortex-m35p": _M33,
    "cortex-m55": replace(_M33, word=0.5, float_divide=16),
    "cortex-m85": _DUAL_ISSUE,
}


def estimate(profile: CallProfile, code: Segment, core: str) -> int:
    """Multiplies the instructions by the mean cost of those that were seen."""
    decoded = {address: thumb.decode(code.data, address - code.address) for address in profile.frequencies}
    before = {address + x.size: x.kind for address, x in decoded.items()}
    spent = sum(count * cost(decoded[x], before.get(x), COSTS[core]) for x, count in profile.frequencies.items())
    seen = sum(profile.frequencies.values())
    return round(profile.instructions * (spent / seen if seen else 1))


def cost(instruction: Decoded, before: InstructionClass | None, costs: CycleCosts) -> float:
    match kind := instruction.kind:
        case _C.LOAD:
            return costs.further_load if before is _C.LOAD else costs.load
        case _C.MULTIPLE | _C.RETURN:
            return 1 + instruction.words * costs.word + (costs.branch - 1 if kind is _C.RETURN else 0)
        case _C.FORWARD_BRANCH:
            return (1 + costs.branch) / 2
        case _C.LOOP_END:
            return 0
        case _C.FLOAT:
            return 1
        case _C.VECTOR | _C.VECTOR_MEMORY:
            # Each takes two cycles, and a load or store overlaps with arithmetic.
            return 1 if before in _OF_VECTORS and before is not kind else 2
        case _C.VECTOR_GATHER:
            return 8
    return float(getattr(costs, kind.name.lower()))
