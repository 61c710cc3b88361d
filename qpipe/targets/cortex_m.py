"""Describes the Cortex-M targets, which use CMSIS-NN's kernels."""

from typing import TYPE_CHECKING

from qpipe.targets.base import Capabilities, KernelLibrary, Target
from qpipe.targets.cores import CORES
from qpipe.targets.family import Family

if TYPE_CHECKING:
    from qpipe.spec.target_section import TargetSpec


_FLASH = {
    "dequantize_per_tensor.out": (2496, 1264, 1444),
    "maximum.out": (2896, 2472, 3228),
    "minimum.out": (2896, 2472, 3228),
    "pad.out": (1332, 1216, 1328),
    "quantize_per_tensor.out": (4876, 1464, 1596),
    "quantized_activation.out": (620, 688, 736),
    "quantized_add.out": (1720, 3368, 1600),
    "quantized_avg_pool2d_nhwc.out": (2688, 2232, 2832),
    "quantized_batch_matmul.out": (3872, 4792, 3328),
    "quantized_conv2d_nhwc.out": (8204, 9008, 5328),
    "quantized_depthwise_conv2d_nhwc.out": (6948, 8512, 11468),
    "quantized_div.out": (4268, 1192, 872),
    "quantized_linear.out": (3872, 4784, 2712),
    "quantized_max_pool2d_nhwc.out": (2968, 2872, 2680),
    "quantized_mul.out": (1276, 1832, 1048),
    "quantized_transpose_conv2d_nhwc.out": (8948, 9152, 7316),
    "softmax.out": (6052, 5160, 5720),
    "transpose.out": (1988, 1736, 2424),
}
"""These include CMSIS-NN's code. A kernel's twin without `_nhwc` is within 100 bytes of it."""

CMSIS_NN = KernelLibrary(
    "cortex_m",
    "cortex_m_kernels",
    "EXECUTORCH_BUILD_CORTEX_M",
    "backends/cortex_m/ops/operators.yaml",
    "qpipe.worker.backends.cortex_m.kernels:Cmsis",
    takes_codes=True,
    new_arguments={
        "quantized_add": {"activation_min": (1, 3), "activation_max": (1, 3)},
        "quantized_avg_pool2d": {"scratch": (1, 4), "ceil_mode": (1, 5)},
        "quantized_batch_matmul": {"scratch": (1, 4)},
        "quantized_conv2d": {"scratch": (1, 4)},
        "quantized_depthwise_conv2d": {"scratch": (1, 4)},
        "quantized_transpose_conv2d": {"scratch": (1, 4), "output_scratch": (1, 4)},
    },
    flash_bytes=_FLASH | {name.replace("_nhwc", ""): sizes for name, sizes in _FLASH.items()},
)

LONGEST_SOFTMAX = 511
_BACKEND = "qpipe.worker.backends.cortex_m:CortexM"
_CAPABILITIES = Capabilities(
    lacks=("adaptive_avg_pool2d", "hardsigmoid", "masked_fill", "max_pool1d", "mean"),
    takes_numbers=False,
    has_dot_products=True,
    transposes_cheaply=True,
    pads_transposed_outputs=False,
    chooses_on_cpu=True,
    longest_softmax=LONGEST_SOFTMAX,
)


class CortexMFamily(Family):
    name = "cortex-m"
    features = ("integer-kernels", "integer-only", "microcontroller")
    targets = tuple(
        Target(core, "cortex-m", _BACKEND, io=("float", "int8"), options=("isa",), delegates=False, hardware=core)
        for core in CORES
    )
    kernels = (CMSIS_NN,)
    converted_io = ("uint8",)

    def capabilities(self, target: Target) -> Capabilities:
        return _CAPABILITIES

    def core(self, section: "TargetSpec") -> str | None:
        return section.kind.chip if section.kind.chip in CORES else None

    def lowers_for(self, section: "TargetSpec") -> str | None:
        return section.instruction_set

    def validate(self, section: "TargetSpec") -> None:
        if section.kind.hardware or (section.kind.backend == _BACKEND and not section.isa):
            self.require_hardware(section.kind)


FAMILY = CortexMFamily()
