"""Plans convolutions, depthwise ones, and the U85's matrix product."""

from typing import Any

import numpy as np

from qpipe.worker.backends.ethos_u.interpreter import weight_orders
from qpipe.worker.backends.ethos_u.interpreter.errors import StreamError
from qpipe.worker.backends.ethos_u.interpreter.feature_maps import element_type, require_sane
from qpipe.worker.backends.ethos_u.interpreter.footprints import Box
from qpipe.worker.backends.ethos_u.interpreter.memory import Array, Machine
from qpipe.worker.backends.ethos_u.interpreter.operations import Computation, operands
from qpipe.worker.backends.ethos_u.interpreter.operations.window import Window
from qpipe.worker.backends.ethos_u.interpreter.planning import Planning
from qpipe.worker.backends.ethos_u.interpreter.registers import choose
from qpipe.worker.backends.ethos_u.interpreter.weight_codecs import decode_fast, decode_standard
from qpipe.worker.backends.ethos_u.interpreter.weight_orders import Traversal

_MICROBLOCK_AREAS = {0: 1, 1: 2, 2: 4, 3: 4, 4: 8, 5: 16}
_WIDEST_PATCH = 64
"""Up to so many inputs for each result are copied side by side, for one matrix product."""


def convolution(plan: Planning, *, depthwise: bool) -> Computation:
    window, (height, width, depth) = Window.from_registers(plan), plan.output_shape
    input_depth = depth if depthwise else plan.registers.size("IFM_DEPTH")
    is_sparse = plan.hardware.is_u85 and bool(plan.registers["WEIGHT_FORMAT"].bits(4))
    order = _traversal(plan, window, 1 if depthwise else input_depth, depthwise=depthwise, sparse=is_sparse)
    kernel, reach = _kernel(plan, order), window.reach(() if depthwise else order.input_slices)
    read = operands.tensor(plan, "IFM", window.input_shape(input_depth), reach, kernel.dtype)
    patch = window.y.size * window.x.size * input_depth

    def accumulate(machine: Machine) -> Array:
        patches = window.patches(window.spread(read(machine)))
        sums: Array
        if depthwise:
            sums = np.einsum("nhwyxc,yxc->nhwc", patches, kernel[:, :, 0])
        elif patch <= _WIDEST_PATCH or patch == input_depth:
            sums = patches.reshape(-1, patch) @ kernel.reshape(patch, depth)
        else:
            sums = np.zeros((len(patches) * height * width, depth), kernel.dtype)
            for row, column in np.ndindex(window.y.size, window.x.size):
                sums += patches[:, :, :, row, column].reshape(-1, input_depth) @ kernel[row, column]
        return sums.reshape(-1, height, width, depth).astype(np.int64)

    return accumulate


def matrix_product(plan: Planning) -> Computation:
    """Plans a 1x1 convolution whose weights are IFM2, with a column for each output channel."""
    window, input_depth = Window.from_registers(plan), plan.registers.size("IFM_DEPTH")
    if window.y.size > 1 or window.x.size > 1:
        raise StreamError("takes its weights from IFM2, and its kernel is not 1x1")
    slices = input_slices(plan, window)

    def columns(block: Box) -> list[Box]:
        return [(range(1), block[2], channels) for channels in slices]

    read = operands.tensor(plan, "IFM", window.input_shape(input_depth), window.reach(slices), np.float64)
    read_weights = operands.tensor(plan, "IFM2", (1, plan.output_shape[2], input_depth), columns, np.float64)

    def accumulate(machine: Machine) -> Array:
        pixels = window.patches(window.spread(read(machine)))[:, :, :, 0, 0]
        sums: Array = pixels @ read_weights(machine).swapaxes(2, 3)
        return sums.astype(np.int64)

    return accumulate


def input_slices(plan: Planning, window: Window) -> list[range]:
    """An operation that sums over channels without any weights takes them as a convolution would."""
    return _traversal(plan, window, plan.registers.size("IFM_DEPTH"), depthwise=False, sparse=False).input_slices


def _traversal(plan: Planning, window: Window, input_depth: int, *, depthwise: bool, sparse: bool) -> Traversal:
    registers, hardware = plan.registers, plan.hardware
    shape = window.y.size, window.x.size, input_depth, plan.output_shape[2]
    require_sane(*shape)
    if hardware.is_u85:
        area = choose(_MICROBLOCK_AREAS, registers["ACC_FORMAT"].bits(8, 3), "the microblock")
        microblock = hardware.macs // (8 * area)
        if microblock < 4 * hardware.weight_decoders:
            raise StreamError(f"has a microblock of {area} positions, which this NPU does not have")
    else:
        microblock = 4 if hardware.macs == 32 else 8
    return Traversal(
        hardware=hardware,
        cores=plan.cores,
        shape=shape,
        stride=(window.y.stride, window.x.stride),
        dilation=(window.y.dilation, window.x.dilation),
        output_block=registers.size("OFM_BLK_DEPTH"),
        output_microblock=microblock,
        input_bits=8 * element_type(registers, "IFM").itemsize,
        depthwise=depthwise,
        kernel_first=bool(registers["KERNEL_STRIDE"].bits(2)),
        sparse=sparse,
    )


def _kernel(plan: Planning, order: Traversal) -> Array:
    is_fast = plan.hardware.is_u85 and plan.registers["WEIGHT_FORMAT"].bits(0)
    if is_fast:
        streams = 1
    elif plan.hardware.is_u85:
        streams = plan.hardware.weight_decoders
    else:
        streams = min(plan.cores, order.shape[3])
    encoded = [plan.fixed_bytes("WEIGHT", stream) for stream in range(streams)]
    if (key := (order, is_fast, *encoded)) not in plan.kernels:
        if is_fast:
            sequences = weight_orders.split_fast_sequence(decode_fast(encoded[0]), order)
        else:
            sequences = list(map(decode_standard, encoded))
        arrange = weight_orders.u85_kernel if plan.hardware.is_u85 else weight_orders.u55_kernel
        kernel = arrange(sequences, order)
        plan.kernels[key] = kernel.astype(_exact_float(kernel, order.input_bits))
    return plan.kernels[key]


def _exact_float(kernel: Array, input_bits: int) -> Any:
    """Only floats get a fast matrix product. They are exact for as long as every sum fits their mantissa."""
    largest_sum = int(np.abs(kernel).sum((0, 1, 2)).max()) << input_bits
    return np.float32 if largest_sum <= 1 << 24 else np.float64
