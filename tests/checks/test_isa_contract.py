"""Each rule of `isa-contract`, on one edited call of a real program."""

import pytest

from qpipe.facts.numerics import MeasureFacts
from qpipe.worker.backends.cortex_m import contract
from qpipe.worker.backends.cortex_m.scratch import scratch_needed
from tests.checks.stored import Stored
from tests.support import status

CONV, DEPTHWISE, TRANSPOSED = (f"quantized_{kind}conv2d_nhwc" for kind in ("", "depthwise_", "transpose_"))
MAX_POOL, AVERAGE, LINEAR = "quantized_max_pool2d_nhwc", "quantized_avg_pool2d_nhwc", "quantized_linear"
FIVE_AXES = {"shape": [1, 1, 4, 4, 4], "dim_order": [0, 1, 2, 3, 4]}


def edited(
    kernel,
    target="cortex-m55",
    options=None,
    tensors=None,
    shifts=(),
):
    """A tensor that is given as None is left out."""
    stored = Stored("kernels", target=target)
    step = next(step for step in stored.main.instructions if step.name == kernel)
    edits = {name: {} for name in step.tensors} | (tensors or {})
    template = step.tensors | {name: step.reads[0] for name in edits if name not in step.tensors}
    given = {name: template[name].model_copy(update=edit) for name, edit in edits.items() if edit is not None}
    reads = [next((new for new in given.values() if new.id == old.id), old) for old in step.reads]
    derived = contract.Derived(shifts, kernel == LINEAR, scratch_needed(kernel, step.tensors, step.options))
    step = step.model_copy(update={"options": step.options | (options or {}), "tensors": given, "reads": reads})
    return stored.change_main(
        instructions=[step.model_copy(update={"faults": list(contract.faults(step, derived)), "dim_orders": {}})]
    )


REFUSED = {
    "wide input": (CONV, {"tensors": {"input": {"dtype": "int16"}}}),
    "narrow bias": (CONV, {"tensors": {"bias": {"dtype": "int8"}}}),
    "quantizing halves": ("quantize_per_tensor", {"tensors": {"input": {"dtype": "float16"}}}),
    "shift too low": (CONV, {"shifts": (-32, 0)}),
    "shift too high": (CONV, {"shifts": (0, 32)}),
    "depthwise batch": (DEPTHWISE, {"tensors": {"input": {"shape": [2, 4, 4, 4]}}}),
    "pool in ceil mode": (MAX_POOL, {"options": {"ceil_mode": True}}),
    "dilated pool": (MAX_POOL, {"options": {"dilation": [2, 2]}}),
    "pool that requantizes": (MAX_POOL, {"options": {"output_zero_point": 1000}}),
    "pool of one size": (AVERAGE, {"options": {"kernel_size": [2]}}),
    "convolution of one stride": (CONV, {"options": {"stride": [1]}}),
    "dilated transpose": (TRANSPOSED, {"options": {"dilation": [1, 2]}}),
    "linear by channel": (LINEAR, {"options": {"requantize_multipliers": [1, 2]}}),
    "softmax over rows": ("softmax", {"options": {"dim": 0}}),
    "softmax around zero": ("softmax", {"options": {"output_zero_point": 0}}),
    "five axes": ("transpose", {"tensors": {"input": FIVE_AXES}}),
    "cropping pad": ("pad", {"options": {"pre_pad": [0, 0, -1, 0]}}),
    "short table": ("quantized_activation", {"tensors": {"lut": {"shape": [255]}}}),
    "broadcast": ("quantized_add", {"tensors": {"other": {"shape": [1, 1, 1, 4]}}}),
    "no kernel_sum": (LINEAR, {"tensors": {"kernel_sum": None}}),
    "bias beside kernel_sum": (LINEAR, {"tensors": {"bias": {"dtype": "int32"}}}),
    "kernel_sum on dsp": (LINEAR, {"target": "cortex-m4"}),
    "short scratch": (CONV, {"tensors": {"scratch": {"shape": [1]}}}),
}
ACCEPTED = {
    "the widest shifts": (CONV, {"shifts": (-31, 31)}),
    "16-bit codes from float": ("quantize_per_tensor", {"tensors": {"out": {"dtype": "int16"}}}),
    "softmax over the last axis by its number": ("softmax", {"options": {"dim": 1}}),
    "broadcast by channel": ("quantized_add", {"tensors": {"other": {"shape": [1, 4, 1, 1]}}}),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refused(case, snapshot):
    kernel, edit = REFUSED[case]
    assert status(edited(kernel).verdict(), "isa-contract") == "passed"
    assert (text := edited(kernel, **edit).text("isa-contract")).count("error[") == 1
    assert text == snapshot


@pytest.mark.parametrize("case", ACCEPTED)
def test_accepted(case):
    kernel, edit = ACCEPTED[case]
    assert status(edited(kernel, **edit).verdict(), "isa-contract") == "passed"


def test_an_unknown_signature_is_not_passed():
    stored = Stored("kernels")
    stored.change_main(instructions=[step.model_copy(update={"tensors": {}}) for step in stored.main.instructions])
    assert status(stored.verdict(), "isa-contract") == status(stored.verdict(), "layout") == "skipped"


def test_a_row_is_refused_on_mve_alone():
    assert "over a single row" in Stored("strided_row").text("isa-contract")
    assert "over a single row" not in Stored("strided_row", target="cortex-m4").text("isa-contract")


def test_quantizing_wraps_on_mve_alone(snapshot):
    assert not Stored("npu").change(MeasureFacts, input_overshoot=32767).text()
    assert Stored("npu").change(MeasureFacts, input_overshoot=32768).text() == snapshot
    dsp = {"name": "ethos-u55-128", "isa": "dsp"}
    assert not Stored("npu", target=dsp).change(MeasureFacts, input_overshoot=32768).text()


@pytest.mark.parametrize("target", ["ethos-u55-256", "ethos-u85-128"])
def test_another_npu(target, snapshot):
    assert Stored("npu", target=target).text() == snapshot
