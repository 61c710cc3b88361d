"""The firmware of the recipes that go from a sensor's bytes to an answer gives PyTorch's answers on QEMU."""

import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image
from safetensors.torch import load_file

import qpipe
from tests.firmware.toolchain import output
from tests.standalone.support import needs_qemu
from tests.support import ROOT

RECIPES = ROOT / "recipes"
pytestmark = [
    pytest.mark.slow,
    needs_qemu,
    pytest.mark.skipif(not shutil.which("arm-none-eabi-gcc"), reason="no GCC for Arm"),
]


def answers(recipe, files):
    assert not qpipe.build(RECIPES / recipe / f"{recipe}.yaml", out="out").findings
    sources = RECIPES / "standalone" / "board.c", RECIPES / recipe / "main.c", *Path("out").glob("*.c")
    flags = "-mcpu=cortex-m4", "-mfloat-abi=hard", "-O2", "-Wall", "-Wextra", "-Werror", "--specs=rdimon.specs"
    output("arm-none-eabi-gcc", *flags, "-Wl,--section-start=.vectors=0", "-Iout", *sources, "-lm", "-o", "main.elf")
    machine = "-machine", "mps2-an386", "-display", "none", "-semihosting", "-kernel", "main.elf"
    return [output("qemu-system-arm", *machine, "-append", file) for file in files]


def trained(recipe, name):
    module = runpy.run_path(RECIPES / recipe / "model.py")[name]()
    module.load_state_dict(load_file(RECIPES / recipe / "weights.safetensors"))
    return module.eval().requires_grad_(False)


def test_the_keyword_spotter_hears_what_pytorch_does():
    speech, module = runpy.run_path(RECIPES / "keywords" / "speech.py"), trained("keywords", "Spotter")
    clips = speech["clips"](16, seed=9)
    for at, clip in enumerate(clips):
        soundfile.write(f"{at}.wav", clip[0], 16000)
    words = [speech["WORDS"][module(torch.from_numpy(clip)).argmax()] for clip in clips]
    assert words == [*speech["WORDS"]] * 4
    assert answers("keywords", [f"{at}.wav" for at in range(16)]) == [f'I heard "{word}".\n' for word in words]


def test_the_detector_sees_what_pytorch_does():
    scenes, module = runpy.run_path(RECIPES / "detector" / "scenes.py"), trained("detector", "Detector")
    drawn = [scenes["scene"](np.random.default_rng(seed)) for seed in range(10, 22)]
    for at, (picture, _) in enumerate(drawn):
        Image.fromarray(picture).save(f"{at}.ppm")
    for (picture, shapes), text in zip(drawn, answers("detector", [f"{at}.ppm" for at in range(12)]), strict=True):
        wanted = module(torch.from_numpy(scenes["as_input"](picture)))
        found = re.findall(r"A (\w+) is at (\S+), (\S+) to (\S+), (\S+), with the score (\S+)\.\n", text)
        assert len(found) == len(wanted["boxes"]) == len(shapes)
        for shape, *box, score in found:
            distance, nearest = (wanted["boxes"] - torch.tensor(list(map(float, box)))).abs().amax(1).min(0)
            assert distance < 2 and shape == scenes["SHAPES"][wanted["labels"][nearest]]
            assert abs(float(score) - wanted["scores"][nearest]) < 0.1
