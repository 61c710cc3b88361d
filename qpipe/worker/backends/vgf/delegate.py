"""Reads and runs VGF files. Without a Vulkan driver, the TOSA graph that one was compiled from runs in its place."""

import functools
import struct

from qpipe.facts.program import Slot
from qpipe.worker.backends.tosa import delegate as tosa
from qpipe.worker.backends.vgf.lowering import Vgf
from qpipe.worker.pte.flat_tables import FlatTable
from qpipe.worker.pte.support import DelegateSupport, Payload, Runner, Signature

_VULKAN_FORMATS = {
    **dict.fromkeys((13, 14, 1000460000), (1, False)),  # R8_UINT, R8_SINT, R8_BOOL_ARM
    **dict.fromkeys((74, 75), (2, False)),  # R16_UINT, R16_SINT
    **dict.fromkeys((98, 99), (4, False)),  # R32_UINT, R32_SINT
    **dict.fromkeys((110, 111), (8, False)),  # R64_UINT, R64_SINT
    76: (2, True),  # R16_SFLOAT
    100: (4, True),  # R32_SFLOAT
}


class VgfFiles(DelegateSupport):
    def engine(self, native: bool) -> str:
        if native:
            return "VGF on Vulkan, through Arm's emulation layer"
        return "the TOSA reference model for VGF delegates (no Vulkan driver)"

    def read(self, blob: bytes) -> Signature:
        if not blob.startswith(b"VGF1"):
            raise ValueError("it is not a VGF file")
        _, _, sequence, _, resource_table, _ = struct.unpack_from("<6Q", blob, 16)
        resources = FlatTable(blob, resource_table).records(0)

        def slot(binding: FlatTable) -> Slot:
            resource = resources[binding.number(1)]
            size, is_float = _VULKAN_FORMATS[resource.number(1)]
            return Slot(shape=resource.record(3).numbers(0, "q"), element_bytes=size, is_float=is_float)

        inputs, outputs = (list(map(slot, FlatTable(blob, sequence).records(field))) for field in (1, 2))
        return Signature(inputs, outputs)

    def runner(self, payload: Payload) -> Runner:
        return functools.partial(tosa.call, payload.graph())

    def unproven(self, payload: Payload) -> str | None:
        if payload.folder and Vgf.compile(payload.graph(), payload.options, payload.folder).blob != payload.blob:
            return f"delegates/{payload.index}.tosa does not compile to the blob of delegate {payload.index}"
        return None
