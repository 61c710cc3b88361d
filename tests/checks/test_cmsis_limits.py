"""Both sides of each limit, as CMSIS-NN's C code behaves on an emulated core of each instruction set."""

import pytest

from qpipe.facts.program import Tensor
from qpipe.worker.backends.cortex_m.limits import (
    CONVOLUTION,
    DEPTHWISE,
    LIMITS,
    TRANSPOSED,
    KernelCall,
    broken_limits,
)
from qpipe.worker.backends.cortex_m.scratch import scratch_needed

EVERY = "scalar dsp mve"


def convolution(name, size=(6, 6), channels=4, window=(3, 3), groups=1, bias=True, **given):
    options = {"stride": [1, 1], "padding": [0, 0], "dilation": [1, 1], "depth_multiplier": 1} | given
    geometry = zip(size, window, *(options[key] for key in ("stride", "padding", "dilation")), strict=True)
    if name == TRANSPOSED:
        result = [(n - 1) * s + k - 2 * p for n, k, s, p, _ in geometry]
    else:
        result = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in geometry]
    weight = [1, *window, channels] if name == DEPTHWISE else [channels, *window, channels // groups]
    shapes = {"input": [1, *size, channels], "weight": weight, "out": [1, *result, channels]}
    return f"{name}_nhwc", shapes | ({"bias": [channels]} if bias else {}), options


def transpose(shape, *order):
    return "transpose", {"input": shape}, {"perm": order}


def extremum(first, second):
    return "maximum", {"self": first, "other": second}, {}


CALLS = {
    "a value for each channel": (extremum([1, 3, 4, 5], [1, 3, 1, 1]), EVERY),
    "the same, first and of three axes": (extremum([3, 1, 1], [2, 1, 4, 1]), EVERY),
    "the same over one row": (extremum([1, 3, 1, 5], [1, 3, 1, 1]), ""),
    "a value for each sample": (extremum([2, 3, 4, 5], [2, 1, 1, 1]), ""),
    "padding past window less stride": (convolution(TRANSPOSED, stride=[2, 2], padding=[2, 0]), EVERY),
    "padding of window less stride": (convolution(TRANSPOSED, window=(4, 3), stride=[2, 2], padding=[2, 3]), ""),
    "padding of half a stride": (convolution(TRANSPOSED, stride=[2, 2], padding=[1, 0]), EVERY),
    "the longest softmax": (("softmax", {"input": [600, 511]}, {}), ""),
    "a longer softmax": (("softmax", {"input": [1, 512]}, {}), EVERY),
    "a window under the stride": (convolution(TRANSPOSED, channels=17, window=(2, 2), stride=[3, 3]), EVERY),
    "17 channels, within a window": (convolution(TRANSPOSED, channels=17, stride=[2, 2], padding=[2, 2]), ""),
    "17 channels, a whole window": (convolution(TRANSPOSED, channels=17, stride=[2, 2], padding=[0, 3]), EVERY),
    "the longest depthwise": (convolution(DEPTHWISE, (3, 32767)), ""),
    "a longer depthwise": (convolution(DEPTHWISE, (32768, 3)), EVERY),
    "the longest convolution": (convolution(CONVOLUTION, (3, 65535)), ""),
    "a longer convolution": (convolution(CONVOLUTION, (3, 65536)), EVERY),
    "one that its padding lengthens": (convolution(CONVOLUTION, (3, 65535), padding=[0, 2]), EVERY),
    "a long pointwise": (convolution(CONVOLUTION, (3, 70000), window=(1, 1)), ""),
    "a long spread input": (convolution(TRANSPOSED, (1, 32768), 17, stride=[2, 2]), EVERY),
    "the widest matrix": (transpose([8, 9362], 1, 0), ""),
    "a wider matrix": (transpose([8, 9363], 1, 0), "mve"),
    "wider matrices": (transpose([2, 1, 8, 9363], 0, 1, 3, 2), "mve"),
    "the same on three axes": (transpose([2, 8, 9363], 0, 2, 1), ""),
    "a tall matrix": (transpose([65536, 2], 1, 0), EVERY),
    "a matrix as it is": (transpose([2, 3], 0, 1), EVERY),
    "matrices as they are": (transpose([2, 2, 2, 3], 0, 1, 2, 3), "mve"),
    "groups without a bias": (convolution(CONVOLUTION, groups=2, bias=False), EVERY),
    "groups with one": (convolution(CONVOLUTION, groups=2), ""),
    "padding as high as the window": (convolution(DEPTHWISE, padding=[3, 4]), ""),
    "higher padding": (convolution(DEPTHWISE, padding=[4, 0]), "dsp"),
    "a strided pointwise row": (convolution(CONVOLUTION, (1, 8), window=(1, 1), stride=[1, 2]), ""),
    "the same, dilated": (convolution(CONVOLUTION, (1, 8), window=(1, 1), stride=[1, 2], dilation=[2, 1]), "mve"),
}


@pytest.mark.parametrize("case", CALLS)
def test_a_call_is_refused_where_it_is_wrong(case):
    (name, shapes, options), wrong_on = CALLS[case]
    assert [
        isa for isa in EVERY.split() if broken_limits(KernelCall.of(name, isa, shapes, options))
    ] == wrong_on.split()


def test_every_limit_is_here():
    calls = [KernelCall.of(name, isa, *rest) for (name, *rest), _ in CALLS.values() for isa in EVERY.split()]
    assert {limit for call in calls for limit in broken_limits(call)} == set(LIMITS)


def test_a_file_in_the_older_layout_is_held_to_the_same():
    _, shapes, options = convolution(DEPTHWISE, (3, 32768))
    shapes |= {"input": [1, 4, 3, 32768], "out": [1, 4, 1, 32766]}
    assert [limit.fix for limit in broken_limits(KernelCall.of(DEPTHWISE, "dsp", shapes, options))] == ["long-axis"]


def test_the_scratch_of_a_transposed_convolution_goes_by_its_stride_in_width():
    name, shapes, options = convolution(TRANSPOSED, (1, 2), window=(3, 2), stride=[1, 4], output_padding=[0, 0])
    options |= {"input_offset": 0, "output_offset": 0, "activation_min": -128, "activation_max": 127}
    tensors = {key: Tensor.model_construct(shape=shape) for key, shape in (shapes | {"scratch": [0]}).items()}
    rows, columns, channels = 3, 8, 4
    assert scratch_needed(name, tensors, options)["dsp"]["scratch"] == rows * columns * channels * 4
