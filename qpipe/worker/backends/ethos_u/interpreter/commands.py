"""Decodes the commands of both instruction sets, by the names that Vela's listing gives them.

A command is a 16-bit code and a 16-bit parameter. If bit 14 of the code is set, a 32-bit payload follows.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

from qpipe.worker.backends.ethos_u.interpreter.errors import StreamError
from qpipe.worker.backends.ethos_u.interpreter.hardware import Hardware

BLOCKDEP = 0x012F
_HAS_PAYLOAD = 0x4000


def _from(first: int, prefix: str, names: str) -> dict[int, str]:
    """Names consecutive codes. A dash stands for one that is not used."""
    return {code: prefix + name for code, name in enumerate(names.split(), first) if name != "-"}


_ADDRESSES = "BASE0 BASE1 BASE2 BASE3 STRIDE_X STRIDE_Y STRIDE_C"
_TILES = "WIDTH0_M1 HEIGHT0_M1 HEIGHT1_M1 - - REGION"
_SHARED = {
    **_from(0x0000, "NPU_OP_", "STOP IRQ CONV DEPTHWISE - POOL ELEMENTWISE"),
    **_from(0x0010, "NPU_OP_", "DMA_START DMA_WAIT KERNEL_WAIT PMU_MASK"),
    **_from(0x0100, "IFM_", "PAD_TOP PAD_LEFT PAD_RIGHT PAD_BOTTOM DEPTH_M1 PRECISION - UPSCALE"),
    **_from(0x0109, "IFM_", f"ZERO_POINT {_TILES}"),
    **_from(0x0111, "OFM_", "WIDTH_M1 HEIGHT_M1 DEPTH_M1 PRECISION BLK_WIDTH_M1 BLK_HEIGHT_M1 BLK_DEPTH_M1"),
    **_from(0x0118, "OFM_", f"ZERO_POINT - {_TILES}"),
    **_from(0x0120, "KERNEL_", "WIDTH_M1 HEIGHT_M1 STRIDE"),
    **_from(0x0124, "", "ACC_FORMAT ACTIVATION ACTIVATION_MIN ACTIVATION_MAX WEIGHT_REGION SCALE_REGION"),
    BLOCKDEP: "BLOCKDEP",
    **_from(0x0130, "DMA0_", "SRC_REGION DST_REGION SIZE0 SIZE1"),
    **_from(0x0180, "IFM2_", f"BROADCAST - - - - PRECISION - - - ZERO_POINT {_TILES}"),
    **_from(0x4000, "IFM_", _ADDRESSES),
    **_from(0x4010, "OFM_", _ADDRESSES),
    **_from(0x4020, "", "WEIGHT_BASE WEIGHT_LENGTH SCALE_BASE SCALE_LENGTH OFM_SCALE"),
    **_from(0x4030, "DMA0_", "SRC DST LEN"),
    **_from(0x4080, "IFM2_", _ADDRESSES),
    **_from(0x4090, "WEIGHT1_", "BASE LENGTH"),
}
_U55 = _SHARED | {
    0x010D: "IFM_IB_END",
    0x0123: "PARALLEL_MODE",
    0x012D: "AB_START",
    0x0181: "IFM2_SCALAR",
    0x018D: "IFM2_IB_START",
    **_from(0x4025, "", "OPA_SCALE OPB_SCALE"),
    **_from(0x4033, "DMA0_", "SKIP0 SKIP1"),
    **_from(0x4092, "SCALE1_", "BASE LENGTH"),
}
_U85 = _SHARED | {
    0x0007: "NPU_OP_RESIZE",
    0x0108: "IFM_BROADCAST",
    **_from(0x012A, "RESIZE_", "X_SCALE_N_M1 Y_SCALE_N_M1 X_OFFSET Y_OFFSET"),
    0x012E: "WEIGHT_FORMAT",
    0x0134: "DMA0_IDX_REGION",
    **_from(0x4025, "", "IFM_SCALE IFM2_SCALE OP_SCALAR"),
    **_from(0x4033, "DMA0_", "SRC_STRIDE0 SRC_STRIDE1 DST_STRIDE0 DST_STRIDE1 IDX IDX_MAX IDX_SKIP1"),
    **_from(0x4092, "", "WEIGHT2_BASE WEIGHT2_LENGTH WEIGHT3_BASE WEIGHT3_LENGTH RESIZE_X RESIZE_Y"),
    0x4100: "NPU_OP_BRANCH",
}


@dataclass(frozen=True)
class Command:
    offset: int
    """It counts bytes from the stream's first command, as in Vela's listing."""
    name: str
    """It names an operation, or the register that the command sets."""
    parameter: int
    payload: int

    def __str__(self) -> str:
        return f"{self.name} at offset {self.offset:#x}"

    @property
    def is_operation(self) -> bool:
        return self.name.startswith("NPU_OP_")

    def bits(self, first: int, count: int = 1) -> int:
        return self.parameter >> first & (1 << count) - 1


def decode(stream: bytes, hardware: Hardware) -> Iterator[Command]:
    names, offset = _U85 if hardware.is_u85 else _U55, 0
    while offset < len(stream):
        try:
            code, parameter = struct.unpack_from("<HH", stream, offset)
            if code not in names:
                raise StreamError(f"the command {code:#06x} at offset {offset:#x} is unknown")
            payload = struct.unpack_from("<I", stream, offset + 4)[0] if code & _HAS_PAYLOAD else 0
        except struct.error:
            raise StreamError(f"the stream ends inside the command at offset {offset:#x}") from None
        yield Command(offset, names[code], parameter, payload)
        offset += 8 if code & _HAS_PAYLOAD else 4
