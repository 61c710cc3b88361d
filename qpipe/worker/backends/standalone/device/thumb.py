"""Sorts Thumb instructions into the classes that the cycle model has costs for."""

from enum import Enum, auto
from typing import NamedTuple


class InstructionClass(Enum):
    SIMPLE = auto()
    MULTIPLY = auto()
    MULTIPLY_ADD = auto()
    LONG_MULTIPLY = auto()
    DIVIDE = auto()
    LOAD = auto()
    STORE = auto()
    MULTIPLE = auto()
    """It loads or stores several words."""
    RETURN = auto()
    """It loads several words, of which one is the program counter."""
    BRANCH = auto()
    """It is always taken, or conditional and backward, as at the end of a loop."""
    FORWARD_BRANCH = auto()
    """It is conditional."""
    LOOP_END = auto()
    FLOAT = auto()
    FLOAT_DIVIDE = auto()
    VECTOR = auto()
    VECTOR_MEMORY = auto()
    VECTOR_GATHER = auto()


class Decoded(NamedTuple):
    size: int
    kind: InstructionClass
    words: int = 0
    """It moves so many words, if it moves several."""


_C = InstructionClass
# Each row is a mask, the bits under it, the class, and the bits that list registers. The first that matches applies.
_NARROW = (
    (0xFFC0, 0x4340, _C.MULTIPLY, 0),
    (0xFF00, 0x4700, _C.BRANCH, 0),  # BX, BLX
    (0xE800, 0x4800, _C.LOAD, 0),  # literal, and register offset
    (0xFE00, 0x5600, _C.LOAD, 0),  # LDRSB
    (0xF000, 0x5000, _C.STORE, 0),
    (0xE800, 0x6800, _C.LOAD, 0),
    (0xE800, 0x6000, _C.STORE, 0),
    (0xE800, 0x8800, _C.LOAD, 0),
    (0xE800, 0x8000, _C.STORE, 0),
    (0xFF00, 0xBD00, _C.RETURN, 0x1FF),
    (0xF600, 0xB400, _C.MULTIPLE, 0x1FF),  # PUSH, POP
    (0xF000, 0xC000, _C.MULTIPLE, 0xFF),
    (0xF500, 0xB100, _C.FORWARD_BRANCH, 0),  # CBZ, CBNZ
    (0xF080, 0xD000, _C.FORWARD_BRANCH, 0),
    (0xF000, 0xD000, _C.BRANCH, 0),
    (0xF800, 0xE000, _C.BRANCH, 0),
)
_WIDE = (
    (0xFE508000, 0xE8108000, _C.RETURN, 0xFFFF),
    (0xFE400000, 0xE8000000, _C.MULTIPLE, 0xFFFF),
    (0xFFF0FFE0, 0xE8D0F000, _C.BRANCH, 0),  # TBB, TBH
    (0xFE400000, 0xE8400000, _C.MULTIPLE, 0x80400000),  # LDRD, STRD
    (0xFFCFF001, 0xF00FC001, _C.LOOP_END, 0),  # LE, LETP
    (0xF8009000, 0xF0009000, _C.BRANCH, 0),  # B, BL
    (0xFC00D000, 0xF0008000, _C.FORWARD_BRANCH, 0),
    (0xFC00D000, 0xF4008000, _C.BRANCH, 0),
    (0xFE100000, 0xF8100000, _C.LOAD, 0),
    (0xFF100000, 0xF8000000, _C.STORE, 0),
    (0xFFD000F0, 0xFB9000F0, _C.DIVIDE, 0),
    (0xFF800000, 0xFB800000, _C.LONG_MULTIPLY, 0),
    (0xFF80F000, 0xFB00F000, _C.MULTIPLY, 0),
    (0xFF800000, 0xFB000000, _C.MULTIPLY_ADD, 0),
    (0xFF300E00, 0xED100A00, _C.LOAD, 0),  # VLDR
    (0xFF300E00, 0xED000A00, _C.STORE, 0),  # VSTR
    (0xFFE00E00, 0xEC400A00, _C.FLOAT, 0),  # VMOV of two registers
    (0xFE000E00, 0xEC000A00, _C.MULTIPLE, 0),  # VLDM, VSTM, VPUSH, VPOP
    (0xFFB00E50, 0xEE800A00, _C.FLOAT_DIVIDE, 0),
    (0xFFBF0ED0, 0xEEB10AC0, _C.FLOAT_DIVIDE, 0),  # VSQRT
    (0xEF000E00, 0xEE000A00, _C.FLOAT, 0),
    (0xFFE00F00, 0xEC000F00, _C.VECTOR, 0),  # VMOV of two lanes
    (0xEFA01E00, 0xEC800E00, _C.VECTOR_GATHER, 0),
    (0xFF001E00, 0xFD001E00, _C.VECTOR_GATHER, 0),
    (0xEE000000, 0xEC000000, _C.VECTOR_MEMORY, 0),
    (0xEC000000, 0xEC000000, _C.VECTOR, 0),
)


def decode(code: bytes, offset: int) -> Decoded:
    bits = int.from_bytes(code[offset : offset + 2], "little")
    if is_wide := bits >= 0xE800:
        bits = bits << 16 | int.from_bytes(code[offset + 2 : offset + 4], "little")
    matches = ((kind, listed) for mask, value, kind, listed in (_WIDE if is_wide else _NARROW) if bits & mask == value)
    kind, listed = next(matches, (_C.SIMPLE, 0))
    words = bits & 0xFF if kind is _C.MULTIPLE and not listed else (bits & listed).bit_count()
    return Decoded(4 if is_wide else 2, kind, words)
