"""Reads a delegate's payload: ExecuTorch's named blocks, one of which is the driver's wrapping of the commands."""

import math
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

from qpipe.worker.backends.ethos_u.interpreter.errors import StreamError

_BLOCK = struct.Struct("<16sIB11x")
_ALIGNMENT = 16
_ACTION = struct.Struct("<BBH")
_SLOT = struct.Struct("<9i")
_CONFIGURE, _STREAM, _NOTHING = 1, 2, 5


@dataclass(frozen=True)
class BlobSlot:
    """A slot is where the runtime puts an input, or finds an output."""

    shape: tuple[int, ...]
    element_bytes: int
    offset: int
    region: int

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.element_bytes


@dataclass(frozen=True)
class Blob:
    driver_payload: bytes | None
    constants: bytes | None
    """These and the payload are None if they are stored outside the blob and were not given."""
    scratch_bytes: int
    inputs: list[BlobSlot]
    outputs: list[BlobSlot]
    has_state: bool = False

    @classmethod
    def read(cls, data: bytes, named_data: Mapping[str, bytes] | None = None) -> Self:
        blocks = {
            name: (named_data or {}).get(content.decode(errors="replace")) if is_external else content
            for name, content, is_external in _blocks(data)
        }
        try:
            return cls(
                driver_payload=blocks["cmd_data"],
                constants=blocks["weight_data"],
                scratch_bytes=struct.unpack("<I", blocks["scratch_size"] or b"")[0],
                inputs=_slots(blocks["inputs"] or b""),
                outputs=_slots(blocks["outputs"] or b""),
                has_state="persistent_size" in blocks,
            )
        except KeyError as missing:
            raise StreamError(f"the blob has no block {missing}") from None
        except struct.error:
            raise StreamError("the blob's sizes, inputs or outputs are not laid out as since ExecuTorch 1.0") from None


def _blocks(data: bytes) -> Iterator[tuple[str, bytes, bool]]:
    """Yields each block's name, its content, and whether that is only the key of data elsewhere."""
    position, key = 0, ""
    while key != "vela_end_stream":
        if position + _BLOCK.size > len(data):
            raise StreamError("the blob ends before its last block")
        name, size, is_external = _BLOCK.unpack_from(data, position)
        content = data[position + _BLOCK.size : position + _BLOCK.size + size]
        key = name.rstrip(b"\0").decode(errors="replace")
        yield key, content, bool(is_external)
        position += _BLOCK.size + size + -size % _ALIGNMENT


def with_stream(data: bytes, stream: bytes) -> bytes:
    """Replaces the commands of a blob. It has to hold its own, in the format COP1, which ends with them."""
    blocks = []
    for name, content, is_external in _blocks(data):
        if name == "cmd_data":
            _, start, _ = _unwrap_actions(content)
            content = (
                content[: start - _ACTION.size] + _ACTION.pack(_STREAM, *divmod(len(stream) // 4, 1 << 16)) + stream
            )
        blocks.append(
            _BLOCK.pack(name.encode(), len(content), is_external) + content + bytes(-len(content) % _ALIGNMENT)
        )
    return b"".join(blocks)


def _slots(block: bytes) -> list[BlobSlot]:
    (count,) = struct.unpack_from("<i", block)
    rows = (_SLOT.unpack_from(block, 4 + row * _SLOT.size) for row in range(count))
    return [BlobSlot(tuple(shape), size, offset, region) for *shape, size, offset, region in rows]


def unwrap(payload: bytes) -> tuple[int, bytes]:
    """Returns the word that names the NPU, and the command stream, from either of the driver's formats."""
    formats = {b"COP1": _unwrap_actions, b"COP2": _unwrap_entry}
    if payload[:4] not in formats:
        raise StreamError("the command stream is in neither of the formats COP1 and COP2")
    try:
        configuration, start, size = formats[payload[:4]](payload)
    except struct.error:
        raise StreamError("the command stream's header is cut short") from None
    if not 0 <= size <= len(payload) - start:
        raise StreamError(f"the command stream has {len(payload) - start} bytes, and its header says {size}")
    return configuration, payload[start : start + size]


def _unwrap_actions(payload: bytes) -> tuple[int, int, int]:
    position, configuration = 4, None
    while True:
        action, high, low = _ACTION.unpack_from(payload, position)
        position += 4
        if action == _CONFIGURE:
            configuration, _version = struct.unpack_from("<II", payload, position)
            position += 8
        elif action == _STREAM and configuration is not None:
            return configuration, position, 4 * (high << 16 | low)
        elif action != _NOTHING:
            raise StreamError(f"the command stream's header has an unexpected driver action, {action}")


def _unwrap_entry(payload: bytes) -> tuple[int, int, int]:
    entry_bytes, metadata_bytes, configuration = struct.unpack_from("<II12xI", payload, 20)
    return configuration, 28 + metadata_bytes, entry_bytes - 4 - metadata_bytes
