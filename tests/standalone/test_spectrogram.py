"""The kernels of a front end for sound, against PyTorch in double precision."""

import random

import numpy as np
import pytest
import torch

from qpipe.worker.backends.standalone import comparison, operators
from qpipe.worker.backends.standalone.kernels import butterflies
from qpipe.worker.backends.tosa.builder import TosaBuilder
from qpipe.worker.backends.tosa.graph import Block, Graph, TosaTensor
from qpipe.worker.ir import spectra
from qpipe.worker.runtime import machine
from tests.standalone.support import M0, M3, M4, WARNINGS, Compiled
from tests.support import slow, zoo


def graph_of(shape, dtype, write):
    """`write` takes a builder and the input, and gives the output."""
    build = TosaBuilder(Block("main", ("x",), (), (), {"x": TosaTensor("x", shape, dtype)}), "t")
    result = write(build, "x")
    return Graph((Block("main", ("x",), (result,), tuple(build.operators), build.tensors),))


def spectrogram(shape, dtype, window, bank=None, **options):
    options = {"hop": 1, "start": 0, "reflects": False, "emphasis": [], "power": 2, "floor": 0.0} | options
    size = spectra.spectrogram(torch.zeros(shape), window, bank=bank, **options).shape

    def write(build, x):
        constants = {"window": window} | ({} if bank is None else {"bank": bank})
        operands = [x, *(build.constant(values.numpy(), "fp32") for values in constants.values())]
        attributes = operators.custom_attributes("spectrogram", ["signal", *constants], options)
        return build(operators.CUSTOM, operands, size, "fp32", **attributes)

    return graph_of(shape, dtype, write)


def drawn(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    size = (4, 6, 16, 20, 28, 32, 60, 64, 90, 128, 400, 420)[seed % 12]
    count, hop, padding = draw.choice([1, 2, 5]), draw.randint(1, size + 2), draw.choice([0, 0, size // 2])
    length = max(size + hop * (count - 1) - 2 * padding, padding + 2) + draw.randint(1, 3)
    window = torch.rand(size) * 10.0 ** draw.randint(-5, 2)
    window[: draw.choice([0, 1])], window[size - draw.choice([0, size // 4]) :] = 0, 0
    power, bins = draw.choice([0, 1, 2, 2]), size // 2 + 1
    bank = torch.rand(5, bins) * (torch.rand(5, bins) < 0.4) if power and draw.random() < 0.7 else None
    return spectrogram(
        (draw.choice([1, 2]), length),
        draw.choice(["int16", "fp32"]),
        window,
        bank,
        count=count,
        hop=hop,
        start=-padding,
        reflects=draw.random() < 0.5,
        emphasis=draw.choice([[], [], [-0.97], [-1.0, 1.0, -1.0], [0.5, 0.03, 0.0]]),
        power=power,
        floor=draw.choice([0.0, 1e-3]) if power == 1 else 0.0,
    )


@pytest.mark.parametrize("core", [M0, M4])
@pytest.mark.parametrize("seed", [*range(6), *map(slow, range(6, 36))])
def test_a_drawn_spectrogram_is_right(seed, core):
    result = Compiled(drawn(seed), core=core).emulated(core, None, *WARNINGS)
    assert (result.fault, result.cases) == (None, 5)


def test_sizes_that_the_kernel_cannot_take_have_no_plan():
    assert [size for size in (2, 22, 255, 400, 441, 480, 512, 514) if butterflies.radices(size)] == [400, 480, 512]


def mel_frame():
    window, bank = torch.hann_window(512) / 32768, zoo("sounds").mel_bank().T.contiguous()
    return spectrogram((1, 512), "int16", window, bank, count=1)


@pytest.mark.parametrize("core", [M0, M3, M4])
def test_quiet_bands_beside_a_loud_tone_keep_their_precision(core):
    generator = torch.Generator().manual_seed(0)
    sounds = [zoo("sounds").sound(512, level, generator) for level in (-60, -60, -30, -6, -6, -6, -0.1)]
    compiled = Compiled(mel_frame(), core=core)
    with compiled.emulator(core) as emulator:
        results = compiled.results(emulator, [comparison.Case("forward", [x.numpy().tobytes()]) for x in sounds])
    for pcm, (result,) in zip(sounds, results, strict=True):
        wanted = (
            torch.fft.rfft(pcm.double() / 32768 * torch.hann_window(512)).abs() ** 2 @ zoo("sounds").mel_bank().double()
        )
        errors = np.abs(np.log(np.frombuffer(result, np.float32) / wanted.numpy()))
        assert errors[wanted > 1e-6 * wanted.max()].max() < 1e-3 and errors.max() < 0.1


def test_a_core_without_an_fpu_multiplies_no_floats():
    compiled = Compiled(mel_frame(), core=M0)
    with compiled.emulator(M0) as emulator:
        assert compiled.on(emulator).fault is None
    assert not [name for name in compiled.image(M0).symbols if name.startswith("__aeabi_f")]


@pytest.mark.parametrize(("core", "old", "new"), [(M4, "k < to", "k < to - 1"), (M0, "+ bank_gain", "+ bank_gain + 1")])
def test_a_planted_fault_is_found(core, old, new):
    (compiled := Compiled(mel_frame(), core=core)).edit(old, new)
    assert "the kernel spectrogram is wrong" in compiled.emulated(core).fault.problem


def test_the_logarithm_is_close_for_every_float():
    some = np.random.default_rng(0).integers(1, 0x7F80_0000, 4000).astype(np.int32).view(np.float32)
    special = [0, -0.0, -1, np.inf, -np.inf, np.nan, 1, 1e-45, 1e-39]
    values = np.concatenate([some, np.linspace(0.5, 2, 4000), special]).astype(np.float32)
    compiled = Compiled(graph_of(values.shape, "fp32", lambda build, x: build("LOG", [x], values.shape, "fp32")))
    machine.compile_for_host(compiled.sources, library := compiled.text.with_name("host.so").absolute())
    ((result,),) = compiled.results(machine.Host(library), [comparison.Case("forward", [values.tobytes()])])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(np.frombuffer(result, np.float32), np.log(values.astype(float)), 2e-7, 2e-7)
