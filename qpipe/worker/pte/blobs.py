"""What a delegate's blob says of itself: its inputs and outputs, and for Ethos-U its scratch and its NPU."""

import struct
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from flatbuffers.table import Table
from tosa.DType import DType
from tosa.TosaGraph import TosaGraph

from qpipe.facts.program import Slot, element_bytes
from qpipe.npu import StreamError
from qpipe.npu.blob import Blob, unwrap

TOSA_TYPES = {
    DType.BOOL: "bool",
    DType.INT8: "int8",
    DType.INT16: "int16",
    DType.INT32: "int32",
    DType.INT48: "int64",
    DType.INT64: "int64",
    DType.FP16: "float16",
    DType.BF16: "bfloat16",
    DType.FP32: "float32",
}

_VULKAN_FORMATS = {
    **dict.fromkeys((13, 14, 1000460000), (1, False)),  # R8_UINT, R8_SINT, R8_BOOL_ARM
    **dict.fromkeys((74, 75), (2, False)),  # R16_UINT, R16_SINT
    **dict.fromkeys((98, 99), (4, False)),  # R32_UINT, R32_SINT
    **dict.fromkeys((110, 111), (8, False)),  # R64_UINT, R64_SINT
    76: (2, True),  # R16_SFLOAT
    100: (4, True),  # R32_SFLOAT
}
_XNNPACK_TYPES = {
    1: (4, True),
    2: (2, True),
    3: (1, False),
    4: (1, False),
    5: (4, False),
    12: (4, False),
    14: (2, True),
}


def _ethos_u(data: bytes) -> dict[str, Any]:
    blob = Blob.read(data)
    facts: dict[str, Any] = {
        side: [Slot(is_float=False, **asdict(slot)) for slot in slots]
        for side, slots in (("inputs", blob.inputs), ("outputs", blob.outputs))
    }
    facts["scratch_bytes"] = blob.scratch_bytes
    if blob.driver_payload is not None:
        configuration, _ = unwrap(blob.driver_payload)
        facts |= {"npu_product": configuration >> 28, "npu_macs": 1 << (configuration & 0xF)}
    return facts


def tosa_io(graph: bytes) -> tuple[list[tuple[str, list[int]]], ...]:
    """The dtype and shape of each input, and of each output."""
    if graph[4:8] != b"TOSA":
        raise ValueError("it is not a TOSA graph")
    block = TosaGraph.GetRootAs(graph).Regions(0).Blocks(0)
    tensors = {tensor.Name(): tensor for tensor in map(block.Tensors, range(block.TensorsLength()))}
    sides = map(block.Inputs, range(block.InputsLength())), map(block.Outputs, range(block.OutputsLength()))
    return tuple(
        [
            (TOSA_TYPES[x.Type()], [x.Shape(axis) for axis in range(x.ShapeLength())])
            for x in map(tensors.__getitem__, side)
        ]
        for side in sides
    )


def _tosa(blob: bytes) -> dict[str, Any]:
    return {
        side: [
            Slot(shape=shape, element_bytes=element_bytes(dtype), is_float="float" in dtype) for dtype, shape in tensors
        ]
        for side, tensors in zip(("inputs", "outputs"), tosa_io(blob), strict=True)
    }


class _Record:
    """A flatbuffer table by field number. Neither VGF nor XNNPACK ships a Python reader."""

    def __init__(self, data: bytes, pointer: int) -> None:
        self.data = data
        self.table = Table(data, pointer + struct.unpack_from("<I", data, pointer)[0])

    def _offset(self, field: int) -> int:
        return int(self.table.Offset(4 + 2 * field))

    def number(self, field: int, code: str = "I") -> int:
        return struct.unpack_from(f"<{code}", self.data, self.table.Pos + at)[0] if (at := self._offset(field)) else 0

    def record(self, field: int) -> "_Record":
        return _Record(self.data, self.table.Pos + self._offset(field))

    def _items(self, field: int, size: int) -> range:
        start, count = (self.table.Vector(at), self.table.VectorLen(at)) if (at := self._offset(field)) else (0, 0)
        return range(start, start + size * count, size)

    def records(self, field: int) -> list["_Record"]:
        return [_Record(self.data, item) for item in self._items(field, 4)]

    def numbers(self, field: int, code: str) -> list[int]:
        return [
            struct.unpack_from(f"<{code}", self.data, item)[0] for item in self._items(field, struct.calcsize(code))
        ]


def _vgf(blob: bytes) -> dict[str, Any]:
    if not blob.startswith(b"VGF1"):
        raise ValueError("it is not a VGF file")
    _, _, sequence, _, resource_table, _ = struct.unpack_from("<6Q", blob, 16)
    resources = _Record(blob, resource_table).records(0)

    def slot(binding: _Record) -> Slot:
        resource = resources[binding.number(1)]
        size, is_float = _VULKAN_FORMATS[resource.number(1)]
        return Slot(shape=resource.record(3).numbers(0, "q"), element_bytes=size, is_float=is_float)

    return {
        side: list(map(slot, _Record(blob, sequence).records(field))) for side, field in (("inputs", 1), ("outputs", 2))
    }


def _xnnpack(blob: bytes) -> dict[str, Any]:
    start, size = struct.unpack_from("<II", blob, 10) if blob[4:8] == b"XH00" else (0, len(blob))
    graph = _Record(blob[start : start + size], 0)
    values = [entry.record(1).record(0) if entry.number(0, "B") == 2 else entry.record(1) for entry in graph.records(2)]
    external = sorted((value for value in values if value.number(5)), key=lambda value: value.number(4))

    def slot(value: _Record) -> Slot:
        size, is_float = _XNNPACK_TYPES[value.number(0, "B")]
        return Slot(shape=value.numbers(2, "I"), element_bytes=size, is_float=is_float)

    return {
        side: [slot(value) for value in external if value.number(5) & flag]
        for side, flag in (("inputs", 1), ("outputs", 2))
    }


_READERS: dict[str, Callable[[bytes], dict[str, Any]]] = {
    "EthosUBackend": _ethos_u,
    "TOSABackend": _tosa,
    "VgfBackend": _vgf,
    "XnnpackBackend": _xnnpack,
}


def describe(backend: str, blob: bytes) -> dict[str, Any]:
    """Fields for a `Delegate`."""
    try:
        return _READERS[backend](blob) if backend in _READERS else {}
    except (StreamError, struct.error, ValueError, LookupError, TypeError, AttributeError) as error:
        return {"unreadable": f"{type(error).__name__}: {error}"}
